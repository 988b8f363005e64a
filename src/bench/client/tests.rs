//! The client against a scripted server with one file, for the turns that a healthy server rarely takes.

use bytes::Bytes;
use fanfs_rpc::net::Listener;
use fanfs_rpc::{Call, Connection, Credential, Limits, Rejection, Service, Target};
use fanfs_xdr::{Decoder, Encoder, List, Opaque, Xdr, XdrError, nfs3};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::session::CALLBACK_PROGRAM;
use super::*;

const SEGMENT_BYTES: u64 = 8192;
const SESSION: SessionId = SessionId([1; 16]);
const LAYOUT: StateId = StateId { seqid: 1, other: [2; 12] };

/// Metadata server and data server in one. A segment's handle is its number.
#[derive(Default)]
struct Script {
    /// The operations that concern data and layouts, as they came.
    log: Vec<String>,
    /// What the next LAYOUTGETs fail with, last first.
    refusals: Vec<Status>,
    return_on_close: bool,
    fence_next_read: bool,
    verifier: [u8; 8],
    back_channel: Option<Connection>,
}

#[derive(Default)]
struct Server(Mutex<Script>);

impl Script {
    fn operation(&mut self, call: &mut Call, opcode: Opcode, out: &mut Encoder) -> Result<Status, XdrError> {
        fn answer<O: Operation>(input: &mut Decoder, out: &mut Encoder, ok: O::Ok) -> Result<O, XdrError> {
            out.put(&ok);
            input.get()
        }
        let (input, change, stateid) = (&mut call.arguments, ChangeInfo::default(), StateId::ANONYMOUS);
        match opcode {
            Opcode::ExchangeId => {
                out.put(&ExchangeIdOk {
                    client: ClientId(1),
                    sequence: 1,
                    flags: ExchangeIdFlags::USE_PNFS_MDS,
                    state_protect: StateProtectOk::None,
                    server_minor_id: 0,
                    server_major_id: Opaque::default(),
                    server_scope: Opaque::default(),
                    implementation: None,
                });
            }
            Opcode::CreateSession => {
                let CreateSessionArgs { sequence, flags, fore, back, .. } = input.get()?;
                out.put(&CreateSessionOk { session: SESSION, sequence, flags, fore, back });
                self.back_channel = Some(call.connection.clone());
            }
            Opcode::Sequence => {
                let SequenceArgs { session, sequence, slot, highest_slot, .. } = input.get()?;
                let (target_highest_slot, flags) = (highest_slot, SequenceFlags::empty());
                out.put(&SequenceOk { session, sequence, slot, highest_slot, target_highest_slot, flags });
            }
            Opcode::ReclaimComplete
            | Opcode::PutRootFh
            | Opcode::DestroySession
            | Opcode::DestroyClientId => {}
            Opcode::PutFh => drop(input.get::<PutFhArgs>()?),
            Opcode::GetFh => FileHandle::default().encode(out),
            Opcode::Access => AccessOk { supported: input.get()?, access: AccessFlags::all() }.encode(out),
            Opcode::GetAttr if input.get::<Bitmap>()? == VOLUME => {
                let mask = Bitmap::of(&[Attribute::LeaseTime, Attribute::FsLayoutTypes]);
                let mut values = Encoder::of(&90u32);
                values.put(&Some(LayoutType::FLEX_FILES));
                out.put(&Attributes { mask, values: values.into_bytes() });
            }
            Opcode::GetAttr => {
                let mask = Bitmap::of(&[Attribute::Type, Attribute::Change, Attribute::Size]);
                let mut values = Encoder::of(&FileType::Regular);
                values.put(&[0; 16]);
                out.put(&Attributes { mask, values: values.into_bytes() });
            }
            Opcode::Open => {
                let (flags, attributes_set, delegation) =
                    (OpenFlags::empty(), Bitmap::EMPTY, Delegation::None);
                answer::<OpenArgs>(
                    input,
                    out,
                    OpenOk { stateid, change, flags, attributes_set, delegation },
                )?;
            }
            Opcode::Close => {
                answer::<CloseArgs>(input, out, CloseOk(stateid))?;
                self.log.push("close".into());
            }
            Opcode::Read => {
                let read = answer::<ReadArgs>(input, out, ReadOk { eof: true, data: "proxied".into() })?;
                self.log.push(format!("proxied read {}", read.offset));
            }
            Opcode::LayoutGet => return Ok(self.grant(input.get()?, out)),
            Opcode::GetDeviceInfo => {
                let version = FlexDeviceVersion {
                    version: 3,
                    minor_version: 0,
                    read_bytes_max: 1 << 20,
                    write_bytes_max: 1 << 20,
                    tightly_coupled: false,
                };
                let addresses = List(vec![call.connection.local().into()]);
                let address = flexible(&FlexDevice { addresses, versions: List(vec![version]) });
                out.put(&GetDeviceInfoOk { address, notifications: Bitmap::EMPTY });
                self.log.push("device".into());
            }
            Opcode::LayoutCommit => {
                let commit = answer::<LayoutCommitArgs>(input, out, LayoutCommitOk { new_size: None })?;
                self.log.push(format!("layoutcommit {}", commit.last_write_offset.unwrap()));
            }
            Opcode::LayoutReturn => {
                self.log.push(match answer::<LayoutReturnArgs>(input, out, LayoutReturnOk(None))?.what {
                    LayoutReturn::File { stateid, .. } => format!("return {}", stateid.seqid),
                    _ => "return all".into(),
                })
            }
            other => panic!("the client sent {other:?}"),
        }
        Ok(Status::Ok)
    }

    fn grant(&mut self, asked: LayoutGetArgs, out: &mut Encoder) -> Status {
        let number = asked.offset / SEGMENT_BYTES;
        self.log.push(format!("layout {number}"));
        if let Some(refusal) = self.refusals.pop() {
            return refusal;
        }
        let server = FlexDataServer {
            device: DeviceId([3; 16]),
            efficiency: 0,
            stateid: StateId::ANONYMOUS,
            handles: List(vec![Opaque(vec![number as u8].into())]),
            user: "1".into(),
            group: "1".into(),
        };
        let mirrors = List(vec![FlexMirror(List(vec![server]))]);
        let content = flexible(&FlexLayout {
            stripe_unit: 0,
            mirrors,
            flags: FlexFlags::empty(),
            stats_interval_seconds: 0,
        });
        let layout =
            Layout { offset: number * SEGMENT_BYTES, length: SEGMENT_BYTES, io_mode: asked.io_mode, content };
        out.put(&LayoutGetOk {
            return_on_close: self.return_on_close,
            stateid: LAYOUT,
            layouts: List(vec![layout]),
        });
        Status::Ok
    }

    fn data(&mut self, mut call: Call) -> Result<Encoder, XdrError> {
        let nfs3::ReadArgs { handle, offset, count } = call.arguments.get()?;
        let procedure = nfs3::Procedure::from_number(call.procedure).unwrap();
        self.log.push(format!("{procedure:?} {}: {offset}+{count}", handle[0]));
        let (wcc, verifier) = (nfs3::Wcc::default(), self.verifier);
        Ok(match procedure {
            nfs3::Procedure::Write => Encoder::of(&nfs3::Reply(Ok(nfs3::WriteOk {
                wcc,
                count,
                committed: call.arguments.get()?,
                verifier,
            }))),
            nfs3::Procedure::Commit => Encoder::of(&nfs3::Reply(Ok(nfs3::CommitOk { wcc, verifier }))),
            _ if std::mem::take(&mut self.fence_next_read) => {
                Encoder::of(&nfs3::Reply::<nfs3::ReadOk>(Err(nfs3::Status::Stale)))
            }
            _ => Encoder::of(&nfs3::Reply(Ok(nfs3::ReadOk {
                attributes: None,
                count: 6,
                eof: true,
                data: "direct".into(),
            }))),
        })
    }
}

fn flexible(body: &impl Xdr) -> LayoutBody {
    LayoutBody { layout_type: LayoutType::FLEX_FILES, body: body.to_bytes() }
}

impl Service for Server {
    async fn call(self: Arc<Self>, mut call: Call) -> Result<Encoder, Rejection> {
        let mut script = self.0.lock();
        if call.version == nfs3::VERSION {
            return Ok(script.data(call)?);
        }
        let CompoundArgs { tag, count, .. } = call.arguments.get()?;
        let (mut reply, mut results) = (CompoundReply { status: Status::Ok, tag, count: 0 }, Encoder::new());
        while reply.count < count && reply.status == Status::Ok {
            let (opcode, mut body) = (call.arguments.get()?, Encoder::new());
            reply.status = script.operation(&mut call, opcode, &mut body)?;
            reply.count += 1;
            results.put(&opcode).put(&reply.status).append(body);
        }
        let mut out = Encoder::of(&reply);
        out.append(results);
        Ok(out)
    }
}

impl Server {
    async fn mount(script: Script) -> (Arc<Self>, Client, DropGuard) {
        let (server, stop) = (Arc::new(Self(Mutex::new(script))), CancellationToken::new());
        let listener = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap();
        let options = Options {
            server: listener.local_addr(),
            path: "/".into(),
            connections: 2,
            slots: 4,
            use_layouts: true,
        };
        tokio::spawn(fanfs_rpc::serve(
            listener,
            server.clone(),
            Limits::new(1 << 20, 64 << 20),
            stop.clone(),
        ));
        (server, Client::mount(&options).await.unwrap(), stop.drop_guard())
    }

    /// What has come since the last look.
    fn log(&self) -> String {
        std::mem::take(&mut self.0.lock().log).join(", ")
    }

    async fn recall(&self) -> Status {
        let (handle, stateid) = (FileHandle::default(), StateId { seqid: 2, ..LAYOUT });
        let what = LayoutRecall::File { handle, offset: 0, length: LENGTH_ALL, stateid };
        let mut out = Encoder::of(&CbCompoundArgs {
            tag: Opaque::default(),
            minor_version: 1,
            callback_ident: 0,
            count: 2,
        });
        out.put(&CbOpcode::Sequence).put(&CbSequenceArgs {
            session: SESSION,
            sequence: 1,
            slot: 0,
            highest_slot: 0,
            cache_this: false,
            referring: List::default(),
        });
        out.put(&CbOpcode::LayoutRecall);
        out.put(&CbLayoutRecallArgs {
            layout_type: LayoutType::FLEX_FILES,
            io_mode: IoMode::Any,
            changed: true,
            what,
        });
        let (procedure, credential) = (Procedure::Compound as u32, Credential::None);
        let target = Target { program: CALLBACK_PROGRAM, version: CALLBACK_VERSION, procedure, credential };
        let connection = self.0.lock().back_channel.clone().unwrap();
        connection.call(&target, out).await.unwrap().get().unwrap()
    }
}

fn zeros(count: usize) -> Bytes {
    vec![0; count].into()
}

#[tokio::test]
async fn a_write_is_cut_at_segments_and_each_is_committed() {
    let (server, client, _stop) = Server::mount(Script::default()).await;
    let file = client.open(client.root(), "f", Intent::Write).await.unwrap();
    file.write(8000, zeros(200), Stability::Unstable).await.unwrap();
    assert_eq!(server.log(), "layout 0, device, Write 0: 8000+192, layout 1, Write 1: 8192+8");
    file.close().await.unwrap();
    // The two commits race.
    assert_eq!(
        server.log().replace("Commit 1", "Commit 0"),
        "Commit 0: 0+0, Commit 0: 0+0, layoutcommit 8199, close"
    );
    assert_eq!(client.direct_bytes(), 200);
    client.unmount().await.unwrap();
    assert_eq!(server.log(), "return all");
}

#[tokio::test]
async fn a_stable_write_needs_no_commit_and_return_on_close_is_honoured() {
    let (server, client, _stop) = Server::mount(Script { return_on_close: true, ..Script::default() }).await;
    let file = client.open(client.root(), "f", Intent::Write).await.unwrap();
    file.write(0, zeros(10), Stability::FileSync).await.unwrap();
    file.close().await.unwrap();
    client.open(client.root(), "f", Intent::Create).await.unwrap().close().await.unwrap();
    client.unmount().await.unwrap();
    assert_eq!(
        server.log(),
        "layout 0, device, Write 0: 0+10, layoutcommit 9, return 1, close, layout 0, return 1, close"
    );
}

#[tokio::test]
async fn a_changed_verifier_fails_the_sync() {
    let (server, client, _stop) = Server::mount(Script::default()).await;
    let file = client.open(client.root(), "f", Intent::Write).await.unwrap();
    file.write(0, zeros(10), Stability::Unstable).await.unwrap();
    server.0.lock().verifier = [9; 8];
    assert!(file.sync().await.unwrap_err().to_string().contains("verifier changed"));
}

#[tokio::test]
async fn a_recalled_layout_is_committed_and_returned_before_more_io() {
    let (server, client, _stop) = Server::mount(Script::default()).await;
    let file = client.open(client.root(), "f", Intent::Write).await.unwrap();
    file.write(0, zeros(10), Stability::Unstable).await.unwrap();
    server.log();
    assert_eq!(server.recall().await, Status::Ok);
    file.write(10, zeros(10), Stability::Unstable).await.unwrap();
    assert_eq!(server.log(), "Commit 0: 0+0, layoutcommit 9, return 2, layout 0, Write 0: 10+10");
    file.close().await.unwrap();
    assert_eq!(server.recall().await, Status::NoMatchingLayout);
}

#[tokio::test]
async fn a_fenced_read_is_repeated_under_a_new_layout() {
    let (server, client, _stop) = Server::mount(Script { fence_next_read: true, ..Script::default() }).await;
    let file = client.open(client.root(), "f", Intent::Read).await.unwrap();
    assert_eq!(file.read(0, 6).await.unwrap(), "direct");
    assert_eq!(server.log(), "layout 0, device, Read 0: 0+6, return 1, layout 0, Read 0: 0+6");
}

#[tokio::test]
async fn a_layout_that_is_put_off_is_asked_for_again_and_one_that_is_refused_is_not() {
    let refusals =
        vec![Status::LayoutUnavailable, Status::Delay, Status::RecallConflict, Status::LayoutTryLater];
    let (server, client, _stop) = Server::mount(Script { refusals, ..Script::default() }).await;
    let file = client.open(client.root(), "f", Intent::Read).await.unwrap();
    assert_eq!(file.read(0, 7).await.unwrap(), "proxied");
    assert_eq!(file.read(9000, 7).await.unwrap(), "proxied");
    assert_eq!(server.log(), "layout 0, layout 0, layout 0, layout 0, proxied read 0, proxied read 9000");
}

#[tokio::test]
async fn a_full_server_fails_the_open_and_the_file_is_closed() {
    let (server, client, _stop) =
        Server::mount(Script { refusals: vec![Status::NoSpc], ..Script::default() }).await;
    let error = client.open(client.root(), "f", Intent::Write).await.err().unwrap();
    assert_eq!(error.status(), Some(Status::NoSpc));
    assert_eq!(server.log(), "layout 0, close");
}
