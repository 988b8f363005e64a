//! The control link's requests, whether or not this server is active.

use std::sync::Arc;

use fanfs_control::reports::{Health, MetadataServerReport, MetadataServerState, StatusReport};
use fanfs_control::{BackupReply, Handler, JoinReply, Link, Procedure, Query, QueryReply, Role};
use fanfs_rpc::Rejection;
use fanfs_store::{Member, Roster};
use fanfs_xdr::{Decoder, Encoder, Xdr};

use super::Leadership;
use super::term::Active;
use crate::backup::{backup_page, is_outrun_by};

impl Handler for Leadership {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        let is_status = procedure == Procedure::Query && arguments.clone().get() == Ok(Query::Status);
        let answer = match self.active() {
            Some(_) if procedure == Procedure::AskRole => Some(Ok(Encoder::of(&Role::Active))),
            Some(active) if procedure == Procedure::Heartbeat => renew(&active, &link, arguments),
            Some(active) => pass_on(active, link.clone(), procedure, arguments).await,
            None => None,
        };
        match answer {
            Some(answer) if is_status => Ok(Encoder::of(&self.complete_status(answer?)?)),
            Some(answer) => answer,
            None if is_status => Ok(Encoder::of(&json(&self.status_of_standby())?)),
            None => self.decline(&link, procedure),
        }
    }
}

/// Answers a heartbeat on the caller's thread, so that a busy term costs no data server its lease.
///
/// Gives `None` unless the leader lease has outlasted the work. A data server's lease counts from before its request, so
/// it then began within the leader lease.
fn renew(active: &Active, link: &Link, mut arguments: Decoder) -> Option<Result<Encoder, Rejection>> {
    let renewal = arguments.get().map(|heartbeat| Encoder::of(&active.server.heartbeat(&heartbeat, link)));
    active.leader_lease().is_held().then_some(renewal.map_err(Into::into))
}

/// Has the term's threads answer. Gives `None` unless the leader lease has outlasted the work.
async fn pass_on(
    active: Active,
    link: Link,
    procedure: Procedure,
    mut arguments: Decoder,
) -> Option<Result<Encoder, Rejection>> {
    let leader_lease = active.leader_lease().clone();
    let Active { server, threads, end, .. } = active;
    let work = threads.spawn(async move {
        if procedure == Procedure::Backup {
            return Ok(Encoder::of(&backup_page(server.fs(), server.io(), arguments.get()?).await));
        }
        if procedure == Procedure::Join {
            let join = arguments.clone().get()?;
            if is_outrun_by(server.fs(), &join).await.map_err(|_| Rejection::SystemError)? {
                end.cancel();
                return Ok(Encoder::of(&JoinReply::Standby { reason: "it is beginning a new term".into() }));
            }
        }
        server.handle(link, procedure, arguments).await
    });
    tokio::select! {
        answer = work => answer.ok().filter(|_| leader_lease.is_held()),
        () = leader_lease.lapsed() => None,
    }
}

fn json(report: &StatusReport) -> Result<QueryReply, Rejection> {
    crate::report::json(report).map(QueryReply::Json).map_err(|_| Rejection::SystemError)
}

impl Leadership {
    /// Gives the roster with this server's own state as it is now, not as it was last read.
    fn roster(&self, own_state: MetadataServerState) -> Roster {
        let Some(shared) = &self.shared else { return Roster::default() };
        let (mut roster, own) = (shared.roster(), shared.member());
        roster.members.retain(|(member, _)| (&member.name, &member.admin) != (&own.name, &own.admin));
        for (_, state) in roster.members.iter_mut().filter(|(_, state)| *state == own_state) {
            *state = MetadataServerState::Standby;
        }
        roster.members.insert(0, (own, own_state));
        roster
    }

    fn other_active(&self) -> Option<Member> {
        let mut members = self.roster(MetadataServerState::Standby).members.into_iter();
        members.find_map(|(member, state)| (state == MetadataServerState::Active).then_some(member))
    }

    fn why_not_active(&self) -> String {
        let whom = match self.other_active() {
            Some(Member { name, admin, .. }) => format!("{name:?} at {admin:?} is"),
            None => "it knows of none that is".to_owned(),
        };
        format!("metadata server {:?} is not active; {whom}", self.name)
    }

    fn decline(&self, link: &Link, procedure: Procedure) -> Result<Encoder, Rejection> {
        let reason = self.why_not_active();
        Ok(match procedure {
            Procedure::AskRole => {
                Encoder::of(&Role::Standby { active: self.other_active().map(|member| member.admin) })
            }
            Procedure::Join => Encoder::of(&JoinReply::Standby { reason }),
            Procedure::Query => Encoder::of(&QueryReply::Failed { reason }),
            Procedure::Backup => Encoder::of(&BackupReply::Failed { reason }),
            // The caller is a data server that had joined. It should look for the active one at once.
            _ => {
                link.connection().close();
                return Err(Rejection::SystemError);
            }
        })
    }

    fn status_of_standby(&self) -> StatusReport {
        let warnings = vec![format!("No active server answered: {}.", self.why_not_active())];
        let mut report = StatusReport { health: Health::Down, warnings, ..StatusReport::default() };
        add_roster(&mut report, self.roster(MetadataServerState::Standby));
        report
    }

    fn complete_status(&self, answer: Encoder) -> Result<QueryReply, Rejection> {
        let reply = QueryReply::from_bytes(answer.into_bytes())?;
        let QueryReply::Json(text) = &reply else { return Ok(reply) };
        let mut report = serde_json::from_slice(text).map_err(|_| Rejection::SystemError)?;
        add_roster(&mut report, self.roster(MetadataServerState::Active));
        json(&report)
    }
}

fn add_roster(report: &mut StatusReport, Roster { members, warnings }: Roster) {
    report.warnings.extend(warnings);
    let active = members.iter().find(|(_, state)| *state == MetadataServerState::Active);
    for (Member { name, admin, policies, exports }, state) in &members {
        let mut differs_in = Vec::new();
        if *state == MetadataServerState::Down {
            report
                .warnings
                .push(format!("Metadata server {name:?} is down. Start it; it is forgotten after a day."));
        } else if let Some((active, _)) = active {
            if *policies != active.policies {
                differs_in.push("policies".to_owned());
            }
            if *exports != active.exports {
                differs_in.push("exports".to_owned());
            }
        }
        if !differs_in.is_empty() {
            report.warnings.push(format!(
                "Standby {name:?} has other {} than the active server; they apply if it takes over. \
                 Copy them over, and reload it.",
                differs_in.join(" and ")
            ));
        }
        let (name, address) = (name.clone(), admin.clone());
        report.metadata_servers.push(MetadataServerReport { name, address, state: *state, differs_in });
    }
}
