//! A rank's side of the check: when it reports, and how it waits for the checker's answer.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::log::{LogPosition, LoggedCall, Logs};
use super::messages::{GroupId, ToChecker};
use super::server::CheckerService;
use crate::error::Result;
use crate::world::service::{ServiceClient, ServiceId, ServiceServer};
use crate::world::{CoordinatorClient, RankList, World, wire};

/// How long a rank waits before it has the checker ask its peers: this much, and [`PER_RANK`] for
/// each rank of the job. The pause lets peers report by themselves, and lets the checker work
/// through their reports.
const PATIENCE: Duration = Duration::from_micros(500);
const PER_RANK: Duration = Duration::from_micros(25);

/// The fingerprints of all of one rank's groups.
pub(crate) struct Fingerprints {
    client: Arc<CoordinatorClient>,
    id: ServiceId,
    logs: Mutex<Logs>,
    /// Held while reports are taken from the logs and sent, so that two threads cannot reorder them.
    sending: Mutex<()>,
}

impl World {
    /// Waits until the calls of the step before this one are matched, and starts the check of this step's.
    /// The earlier calls have had a whole step for their check, so the wait is over at once as a rule.
    pub(crate) fn end_step(&self) -> Result<()> {
        if let Some(fingerprints) = self.service::<Fingerprints>() {
            let earlier = fingerprints.logs.lock().end_step();
            fingerprints.await_match(&earlier)?;
            fingerprints.report_used();
        }
        self.check()
    }
}

impl Fingerprints {
    pub fn service(client: &Arc<CoordinatorClient>, id: ServiceId) -> Arc<dyn ServiceClient> {
        let client = Arc::clone(client);
        Arc::new(Self { client, id, logs: Mutex::default(), sending: Mutex::default() })
    }

    pub fn of(world: &World) -> Arc<Self> {
        world.shared_service().expect("every world is made with this service")
    }

    /// The first cause, if the job has failed.
    pub fn check_job(&self) -> Result<()> {
        self.client.check()
    }

    pub fn is_of_expendable_job(&self) -> bool {
        self.client.is_expendable()
    }

    /// Tells the checker of a new group. Its first member calls this before the others learn the `id`.
    pub fn announce_group(&self, id: GroupId, name: &str, ranks: &[usize]) {
        if ranks.len() > 1 {
            self.send(&ToChecker::OpenGroup(id, name.into(), RankList::of(ranks.iter().copied())));
        }
    }

    pub fn open_log(&self, id: GroupId, name: &str, size: usize, timeout: Duration) {
        self.logs.lock().open(id, name, size, timeout);
    }

    /// Logs a call that is about to be made.
    pub fn enter(&self, id: GroupId, call: LoggedCall) -> Result<LogPosition> {
        let (position, overdue) = self.logs.lock().enter(id, call);
        self.send_reports();
        overdue.map_or(Ok(()), |overdue| self.await_match(&[overdue])).map(|()| position)
    }

    /// Notes that the results of these calls are being used.
    pub fn rely_on(&self, position: LogPosition) {
        self.logs.lock().rely_on(position);
    }

    /// Starts the check of all calls whose results were used.
    pub fn report_used(&self) {
        let used = self.logs.lock().used();
        self.report(&used);
    }

    /// Waits until all calls whose results were used are matched.
    pub fn confirm_used(&self) -> Result<()> {
        let used = self.logs.lock().used();
        self.await_match(&used).and(self.client.check())
    }

    /// Has all calls checked, without waiting. A rank that has stopped making calls may be stuck in one.
    pub fn request_check(&self) {
        if self.report_all() {
            self.send(&ToChecker::Blocked);
        }
    }

    /// Reports all calls made so far, and returns whether any of them is not matched yet.
    fn report_all(&self) -> bool {
        let made = self.logs.lock().made();
        self.report(&made);
        !made.is_empty()
    }

    fn report(&self, positions: &[LogPosition]) {
        self.logs.lock().report(positions);
        self.send_reports();
    }

    /// Returns once all queued reports are on their way, whichever thread sends them.
    fn send_reports(&self) {
        let _in_order = self.sending.lock();
        let reports = self.logs.lock().take_reports();
        if !reports.is_empty() {
            self.send(&ToChecker::Reports(reports));
        }
    }

    fn send(&self, message: &ToChecker) {
        self.client.send_to_service(self.id, message);
    }

    fn await_match(&self, positions: &[LogPosition]) -> Result<()> {
        let unmatched =
            |logs: &Logs| positions.iter().copied().find(|&position| !logs.is_matched(position));
        let wait =
            |time| self.client.wait_for_service(time, || unmatched(&self.logs.lock()).is_none());
        let (timeout, has_transfers) = {
            let logs = self.logs.lock();
            let has_transfers =
                positions.iter().any(|&position| logs.has_unmatched_transfers(position));
            (positions.iter().map(|&position| logs.timeout(position)).max(), has_transfers)
        };
        let Some(timeout) = timeout else { return Ok(()) };
        self.report(positions);
        // The other end of a transfer has no reason to report just now, so it is asked at once.
        if has_transfers || !wait(PATIENCE + PER_RANK * self.client.job_size() as u32) {
            self.send(&ToChecker::Blocked);
            wait(timeout);
        }
        let late = {
            let logs = self.logs.lock();
            unmatched(&logs).map(|position| logs.describe_first_unmatched(position))
        };
        let Some(call) = late else { return Ok(()) };
        self.client.check()?;
        Err(self.client.give_up(&call, &[], timeout))
    }
}

impl ServiceClient for Fingerprints {
    fn server(&self) -> Box<dyn ServiceServer> {
        Box::new(CheckerService::new(self.client.job_size()))
    }

    fn receive(&self, message: &[u8]) -> Result<()> {
        let notice = wire::decode(message)?;
        self.logs.lock().hear(notice);
        self.send_reports();
        Ok(())
    }

    fn send_pending(&self) {
        self.report_all();
    }

    fn answer(&self, question: &[u8]) -> Option<Vec<u8>> {
        self.logs.lock().answer(question)
    }

    fn settle(&self) -> Result<()> {
        let made = self.logs.lock().made();
        self.await_match(&made)
    }
}
