//! The trace as a service of the job: opening it while the ranks join, and writing other hosts' spans.

use std::path::PathBuf;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::file::{TRACE, TraceFile};
use super::timeline::{Sink, Timeline};
use crate::error::Result;
use crate::world::service::{Response, ServiceClient, ServiceId, ServiceServer};
use crate::world::{self, CoordinatorClient, wire};

pub(crate) struct Tracer {
    client: Arc<CoordinatorClient>,
    id: ServiceId,
    /// `None` unless the job is traced.
    path: Option<PathBuf>,
    /// Rank 0 makes the file, and shares it with the coordinator through this.
    created: Arc<OnceCell<TraceFile>>,
    timeline: OnceCell<Timeline>,
}

/// The coordinator's side, which writes the spans of other hosts.
struct Writer(Arc<OnceCell<TraceFile>>);

impl Tracer {
    pub fn service(client: &Arc<CoordinatorClient>, id: ServiceId) -> Arc<dyn ServiceClient> {
        let path = world::own_variable(TRACE).filter(|it| !it.is_empty()).map(PathBuf::from);
        let client = Arc::clone(client);
        Arc::new(Self { client, id, path, created: Arc::default(), timeline: OnceCell::new() })
    }

    pub(super) fn timeline(&self) -> Option<&Timeline> {
        self.timeline.get()
    }

    fn start_recording(&self, sink: Sink) {
        let (rank, size) = (self.client.rank(), self.client.job_size());
        // A number that cannot be read is an error when the replica joins its run.
        let replica = world::coordinator_address().and_then(|_| world::replica_number().ok());
        let before = replica.map_or(0, usize::from) * size;
        self.timeline.get_or_init(|| Timeline::new(before + rank, before + size, sink));
    }
}

impl ServiceClient for Tracer {
    fn server(&self) -> Box<dyn ServiceServer> {
        Box::new(Writer(Arc::clone(&self.created)))
    }

    fn before_join(&self) -> Result<()> {
        if let (Some(path), 0) = (&self.path, self.client.rank()) {
            let file = self.created.get_or_try_init(|| match world::coordinator_address() {
                // The replicas of one launcher share the file that it has begun.
                Some(_) if path.metadata().is_ok_and(|it| it.len() > 0) => TraceFile::open(path),
                _ => TraceFile::create(path),
            })?;
            self.start_recording(Sink::File(file.clone()));
        }
        Ok(())
    }

    fn after_join(&self, this_host: usize) -> Result<()> {
        if let (Some(path), 1..) = (&self.path, self.client.rank()) {
            self.start_recording(match this_host {
                0 => Sink::File(TraceFile::open(path)?),
                _ => Sink::Coordinator(Arc::clone(&self.client), self.id),
            });
        }
        Ok(())
    }

    fn before_goodbye(&self) {
        if let Some(timeline) = self.timeline() {
            timeline.flush();
        }
    }
}

impl ServiceServer for Writer {
    fn receive(&mut self, _rank: usize, message: &[u8]) -> Response {
        if let (Some(file), Ok(text)) = (self.0.get(), wire::decode::<String>(message)) {
            file.append(&text);
        }
        Response::default()
    }

    fn outlives_failure(&self) -> bool {
        true
    }
}
