//! Against a real S3 server: conda-forge's SeaweedFS, on loopback.

use std::process::{Child, Command, Stdio};

use super::*;

const IDENTITIES: &str = r#"{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
    "credentials": [{"accessKey": "test", "secretKey": "test-secret"}]}]}"#;

struct Seaweed {
    process: Child,
    endpoint: String,
    /// The sockets that the server makes whatever its directory is, and leaves behind when it is killed.
    sockets: Vec<String>,
    _home: TempDir,
}

impl Seaweed {
    /// Starts a server with the bucket `cold`.
    async fn start() -> Self {
        let home = TempDir::new().unwrap();
        std::fs::write(home.path().join("keys"), IDENTITIES).unwrap();
        let mut command = Command::new("weed");
        command.current_dir(&home).args([
            "-logtostderr",
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]);
        command.args(["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"]);
        command.args(["-volume.minFreeSpace=0", "-s3", "-s3.port.iceberg=0", "-s3.config=keys"]);
        let (mut listeners, mut sockets, mut port) = (Vec::new(), Vec::new(), 0);
        for part in ["master", "volume", "filer", "s3"] {
            for (flag, socket) in [("port.grpc", "-grpc"), ("port", "")] {
                let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
                port = listener.local_addr().unwrap().port();
                command.arg(format!("-{part}.{flag}={port}"));
                sockets.push(format!("/tmp/seaweedfs-{part}{socket}-{port}.sock"));
                listeners.push(listener);
            }
        }
        drop(listeners);
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let process = process.expect("`weed` is on the PATH; scripts/test installs it");
        let mut server = Self { process, endpoint: format!("http://127.0.0.1:{port}"), sockets, _home: home };
        let deadline = Instant::now() + 2 * TIMEOUT;
        while server.request("PUT", "cold").is_none() {
            assert!(
                server.process.try_wait().unwrap().is_none() && Instant::now() < deadline,
                "weed did not start"
            );
            sleep(Duration::from_millis(250)).await;
        }
        server
    }

    fn request(&self, method: &str, path: &str) -> Option<String> {
        let mut curl = Command::new("curl");
        curl.args(["-fs", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "test:test-secret"]);
        let output =
            curl.args(["-m", "30", "-X", method, &format!("{}/{path}", self.endpoint)]).output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        for socket in self.sockets.iter() {
            drop(std::fs::remove_file(socket));
        }
    }
}

fn buckets(secret: &str) -> Buckets {
    let variables = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", secret)];
    Buckets::from_variables(variables.map(|(name, value)| (name.into(), value.into())))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_real_server_keeps_objects_and_its_errors_are_understood() {
    let server = Seaweed::start().await;
    let mut rig = Rig::start(buckets("test-secret")).await;
    rig.bucket.endpoint = Some(server.endpoint.clone());
    let prefix = buckets("test-secret").open(&rig.bucket).unwrap();
    let check = async |copy: &RemoteCopy| rig.order(RemoteTask::Check(copy.clone())).await;

    for (object, length) in [(1, 0), (2, 100), (3, 9 * MIB + 1)] {
        let data = pattern(length);
        let copy = rig.archive(object, &data).await;
        assert_eq!(check(&copy).await, RemoteOutcome::Done);
        assert!(rig.read_all(object, Rights::REMOTE, length).await == data);
        for _ in 0..2 {
            assert_eq!(rig.erase(object).await, RemoteOutcome::Done);
        }
        assert!(is_bad(&check(&copy).await));
    }

    // It fails once its parts have begun.
    assert!(matches!(rig.upload(3, 9 * MIB).await, RemoteOutcome::Local(Outcome::Failed { .. })));
    until(|| !server.request("GET", "cold?uploads=").unwrap().contains("<UploadId>")).await;

    let copy = rig.archive(4, &pattern(MIB)).await;
    let short = prefix.store.get_range(&key(4), 0..100).await.unwrap();
    prefix.store.put(&key(4), short.into()).await.unwrap();
    assert_eq!(rig.read_through(4, MIB - 1, 1).await, Err(Status::Io));

    let path = prefix.key(b"file").unwrap();
    prefix.store.put(&path, "first".into()).await.unwrap();
    let listed = prefix.store.list_with_delimiter(Some(&prefix.root)).await.unwrap().objects;
    let stamp =
        fanfs_remote::stamp_of_object(listed.iter().find(|object| object.location == path).unwrap()).unwrap();
    let original = rig.describe(5, imported(Source::Prefix(rig.bucket.clone()), stamp, 0, 5));
    assert_eq!(rig.read_through(5, 1, 3).await.unwrap(), "irs");
    prefix.store.put(&path, "other".into()).await.unwrap();
    assert!(is_bad(&check(&original).await));

    let bucket = Bucket { url: "s3://absent".into(), ..rig.bucket.clone() };
    let absent = RemoteCopy::at(Location::Archived { bucket, key: "4".into() }, 1);
    assert_eq!(
        check(&absent).await,
        RemoteFault::away("\"s3://absent/4\": the server answers NoSuchBucket").into()
    );
    let refused = buckets("wrong").open(&rig.bucket).unwrap().get(&key(4), 0..1, None).await;
    assert_eq!(refused.unwrap_err(), RemoteFault::away("the server answers SignatureDoesNotMatch"));
    drop(server);
    let outcome = check(&copy).await;
    assert!(is_away(&outcome) && format!("{outcome:?}").contains("refused"), "{outcome:?}");
}
