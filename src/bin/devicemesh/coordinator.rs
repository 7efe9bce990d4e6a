//! `devicemesh coordinator`: the coordinator of an elastic run whose replicas are started by others.

use std::io::{self, Write};

use devicemesh::elastic::Coordinator;

use crate::Result;

#[derive(clap::Args)]
#[command(
    after_help = "It asks for the DEVICEMESH_TOKEN that it has itself. Give each replica that, and the address as \
                        DEVICEMESH_COORDINATOR. It stores nothing, so it can be started again at any time."
)]
pub struct Args {
    /// The replicas of the run at full strength
    #[arg(long, value_name = "N")]
    replicas: usize,
    /// With fewer replicas, the run waits
    #[arg(long, value_name = "N", default_value_t = 1)]
    min_replicas: usize,
    /// Where it listens. Other hosts need this host's name or address here
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:29600")]
    listen: String,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let say = |line: &str| _ = writeln!(io::stderr(), "{line}");
        let coordinator = Coordinator::listen(&self.listen, self.replicas, self.min_replicas, say)?;
        say(&format!("listening on {}", coordinator.address()));
        Ok(coordinator.wait()?)
    }
}
