//! Importing from an S3 server that knows one key and one region, and withholds some objects.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::*;
use crate::harness::until;

/// Each key with its contents and its storage class.
const OBJECTS: [(&str, &str, &str); 6] = [
    ("set/cold", "cold", "DEEP_ARCHIVE"),
    ("set/denied", "denied", "STANDARD"),
    ("set/instant", "instant", "GLACIER_IR"),
    ("set/train", "", "STANDARD"),
    ("set/train/a", "one", "STANDARD"),
    ("set/warm", "warm", "STANDARD"),
];
const REGION: &str = "eu-north-1";

struct Policy {
    access_key: &'static str,
    withholds: bool,
}

fn listing(prefix: &str) -> String {
    let (mut objects, mut directories) = (String::new(), String::new());
    for (key, data, class) in OBJECTS {
        match key.strip_prefix(prefix).map(|rest| rest.split_once('/')) {
            Some(Some((name, _))) => {
                directories += &format!("<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
            }
            Some(None) => {
                objects +=
                    &format!("<Contents><Key>{key}</Key><Size>{}</Size><ETag>\"v1\"</ETag>", data.len());
                objects += &format!(
                    "<LastModified>2024-01-01T00:00:00Z</LastModified><StorageClass>{class}</StorageClass></Contents>"
                );
            }
            None => {}
        }
    }
    format!("<ListBucketResult>{objects}{directories}</ListBucketResult>")
}

/// The status, further headers and body for a GET.
fn answer(request: &str, policy: &Policy) -> (u16, String, String) {
    let error = |status, code| (status, String::new(), format!("<Error><Code>{code}</Code></Error>"));
    let between = |start, ends: &[char]| request.split_once(start)?.1.split(ends).next();
    if !request.contains(&format!("Credential={}/", policy.access_key)) {
        return error(403, "InvalidAccessKeyId");
    } else if !request.contains(&format!("/{REGION}/s3/")) {
        return error(400, "AuthorizationHeaderMalformed");
    } else if let Some(prefix) = between("prefix=", &['&', ' ']) {
        return (200, String::new(), listing(&prefix.replace("%2F", "/")));
    }
    match OBJECTS.iter().find(|(key, ..)| between("GET /data/", &[' ']) == Some(key)) {
        None => error(404, "NoSuchKey"),
        Some((.., "DEEP_ARCHIVE")) if policy.withholds => error(403, "InvalidObjectState"),
        Some(("set/denied", ..)) if policy.withholds => error(403, "AccessDenied"),
        Some((_, data, _)) => {
            let last: usize = between("bytes=0-", &['\r']).unwrap().parse().unwrap();
            let range = format!("Content-Range: bytes 0-{last}/{}\r\n", data.len());
            (
                206,
                range + "ETag: \"v1\"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n",
                data[..=last].into(),
            )
        }
    }
}

fn serve(mut stream: TcpStream, policy: &Mutex<Policy>) {
    let (mut reader, mut request) = (BufReader::new(&stream), String::new());
    while reader.read_line(&mut request).is_ok_and(|length| length > 2) {}
    let (status, headers, body) = answer(&request, &policy.lock().unwrap());
    let head =
        format!("HTTP/1.1 {status} S3\r\nConnection: close\r\nContent-Length: {}\r\n{headers}", body.len());
    let _ = stream.write_all(format!("{head}\r\n{body}").as_bytes());
}

/// Gives the server's policy, and the options that lead to it with the profile `sets` of the file `keys`.
fn start_server(cluster: &Cluster) -> (Arc<Mutex<Policy>>, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, policy) = (listener.local_addr().unwrap(), Policy { access_key: "FIRST", withholds: true });
    let policy = Arc::new(Mutex::new(policy));
    let served = policy.clone();
    std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &served)));
    write_keys(cluster, "keys", "FIRST");
    (policy, format!("--endpoint http://{address} --region {REGION} --credentials-file @keys --profile sets"))
}

fn write_keys(cluster: &Cluster, file: &str, access_key: &str) {
    let text = format!("[sets]\naws_access_key_id = {access_key}\naws_secret_access_key = never-stored\n");
    fs::write(cluster.home.path(file), text).unwrap();
}

fn holds(top: &Path, text: &str) -> bool {
    match top.read_dir() {
        Ok(mut entries) => entries.any(|entry| holds(&entry.unwrap().path(), text)),
        Err(_) => {
            let mut start = Vec::new();
            File::open(top).unwrap().take(1 << 20).read_to_end(&mut start).unwrap();
            start.windows(text.len()).any(|window| window == text.as_bytes())
        }
    }
}

#[test]
fn keys_that_are_withheld_are_named_fail_alone_and_are_read_once_they_are_given_out() {
    let cluster = Cluster::start();
    let ((policy, options), path) = (start_server(&cluster), |name| cluster.home.path(name));
    let report = cluster.report(&format!("import s3://data/set /set {options}"));
    let mut named =
        Vec::from_iter(report["problems"].as_array().unwrap().iter().map(|it| it["path"].as_str().unwrap()));
    named.sort();
    assert_eq!((named, &report["added"]), (vec!["cold", "denied"], &json!(6)));
    assert!(report.to_string().contains("DEEP_ARCHIVE"), "{report}");

    cluster.command("export /set @out").fails_with(&["not everything"]);
    let found = describe(&path("out"));
    assert_eq!(
        Vec::from_iter(found.keys().map(|it| it.to_str().unwrap())),
        ["", "instant", "train", "train/a", "warm"]
    );
    assert_eq!([mode(&path("out")), mode(&path("out/warm"))], [0o700, 0o600]);
    let status = cluster.mds.status();
    assert!(
        status["health"] == "ok" && status["warnings"].to_string().contains("s3://data/set/"),
        "{status}"
    );

    policy.lock().unwrap().withholds = false;
    until("the restored keys are exported", || {
        cluster.command("export /set @out").ends();
        path("out/cold").exists() && path("out/denied").exists()
    });
    assert_eq!(fs::read(path("out/cold")).unwrap(), b"cold");
}

#[test]
fn a_bucket_is_read_with_its_own_keys_which_can_change_and_are_never_stored() {
    let cluster = Cluster::start();
    let (policy, options) = start_server(&cluster);
    let (endpoint, _) = options.split_once(" --region").unwrap();
    cluster.command(&format!("import s3://data/set /set {endpoint}")).fails_with(&["InvalidAccessKeyId"]);
    cluster.command(&format!("import s3://data/se /set {options}")).fails_with(&["no key lies below"]);
    cluster.command("du /set").fails_with(&["no such file"]);
    cluster.report(&format!("import s3://data/set /set {options}"));
    cluster.command("snapshot create /set v1").succeeds();

    policy.lock().unwrap().access_key = "SECOND";
    write_keys(&cluster, "keys", "SECOND");
    cluster.report("export /set/warm @out");
    assert_eq!(cluster.report("import s3://data/set /set")["unchanged"], 6);

    policy.lock().unwrap().access_key = "THIRD";
    write_keys(&cluster, "other", "THIRD");
    assert_eq!(
        cluster.report("import s3://data/set /set --credentials-file @other --profile sets")["unchanged"],
        6
    );
    cluster.report("export /set/.snapshot/v1/instant @out");
    assert_eq!(fs::read(cluster.home.path("out/instant")).unwrap(), b"instant");

    assert!(holds(&cluster.mds.directory, "s3://data/set") && !holds(&cluster.mds.directory, "never-stored"));
    assert!(!cluster.servers.iter().any(|server| server.has_logged("never-stored")));
}

#[test]
fn buckets_of_one_name_on_two_servers_keep_their_own_keys() {
    let cluster = Cluster::start();
    let ((_, first), (policy, second)) = (start_server(&cluster), start_server(&cluster));
    policy.lock().unwrap().access_key = "SECOND";
    write_keys(&cluster, "other", "SECOND");
    let second = second.replace("@keys", "@other");
    cluster.report(&format!("import s3://data/set /first {first}"));
    cluster.report(&format!("import s3://data/set /second {second}"));
    assert_eq!(cluster.report("import s3://data/set /first")["unchanged"], 6);
    let (endpoint, _) = first.split_once(" --region").unwrap();
    cluster.report(&format!("import s3://data/set /third {endpoint}/"));

    cluster.command("snapshot create /first v1").succeeds();
    cluster.report(&format!("import s3://data/set /first {second}"));
    for (number, top) in ["/first/.snapshot/v1", "/first", "/second", "/third"].iter().enumerate() {
        cluster.report(&format!("export {top}/warm @out{number}"));
    }
}

#[test]
fn a_public_mode_from_an_earlier_run_is_named_and_can_be_taken_back() {
    let cluster = Cluster::start();
    let (policy, options) = start_server(&cluster);
    policy.lock().unwrap().withholds = false;
    let warns = |options: &str| {
        let report = cluster.report(&format!("import s3://data/set /set{options}"));
        assert_eq!(report["conflicts"], 0, "{report}");
        report.to_string().contains("--mode 600")
    };
    assert!(!warns(&format!(" {options} --mode 644")));
    cluster.command("source retire /set").succeeds();
    assert_eq!(["", "", " --mode 600", ""].map(warns), [true, true, false, false]);
    cluster.report("export /set @out");
    assert_eq!(mode(&cluster.home.path("out/warm")), 0o600);
}

#[test]
fn retiring_names_the_keys_that_are_withheld_and_moves_in_the_rest() {
    let cluster = Cluster::start();
    let (policy, options) = start_server(&cluster);
    cluster.report(&format!("import s3://data/set /set {options}"));
    let said = cluster.command("source retire /set").fails_with(&["still at risk"]);
    let names = |key| said.lines().any(|line| line.contains(key) && line.contains("refuses its key"));
    assert!(names("set/cold") && names("set/denied"), "{said}");
    assert_eq!(cluster.report("source list")[0]["files_left"], 2);

    policy.lock().unwrap().withholds = false;
    cluster.command("source retire /set").succeeds();
}
