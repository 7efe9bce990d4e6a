//! What a launcher must know to start its ranks. On several hosts, the rendezvous sends it to each.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::net::{self, Token};
use crate::world::{self, store};

/// How long node 0's own address may take to show that it can be reached.
const TRIAL: Duration = Duration::from_secs(3);

/// One start of all ranks, as it concerns one launcher.
#[derive(Serialize, Deserialize)]
pub(super) struct Attempt {
    pub restarts: usize,
    pub node: usize,
    pub first_rank: usize,
    pub world_size: usize,
    /// As the two above, among the ranks that have this host's role.
    pub first_role_rank: usize,
    pub role_size: usize,
    /// An address that node 0 has itself, if the job's address only leads there.
    pub first_address: Option<IpAddr>,
    /// The name of node 0.
    pub first_host: String,
    /// The port of the store on node 0. `None` on one host, where the ranks use their launcher's
    /// own store.
    pub port: Option<u16>,
    pub token: DrawnToken,
}

/// The text of the token that a launcher has drawn for the ranks. `None` if the user has set a
/// token on every host, which then never travels.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DrawnToken(pub Option<String>);

impl DrawnToken {
    pub fn new() -> Result<Self> {
        world::token().is_none().then(Token::draw).transpose().map(Self)
    }

    /// The token that ranks will have, whoever has chosen it.
    pub fn in_effect(&self) -> Option<Token> {
        self.0.clone().or_else(world::token).as_deref().map(Token::of)
    }
}

impl Attempt {
    pub fn on_one_host(ranks: usize, restarts: usize) -> Result<Self> {
        let token = DrawnToken::new()?;
        let first_host = world::host_name();
        Ok(Self {
            restarts,
            node: 0,
            first_rank: 0,
            world_size: ranks,
            first_role_rank: 0,
            role_size: ranks,
            first_address: None,
            first_host,
            port: None,
            token,
        })
    }

    /// Where the ranks find the store, in a job that meets at `host`.
    pub fn store_host(&self, host: &str) -> String {
        let Some(port) = self.port else { return net::on_loopback(host).into() };
        // A Kubernetes service forwards the port of the rendezvous alone, and not the store's.
        // Behind NAT it is node 0's own address that may be out of reach.
        let answers =
            |ip: &String| store::Client::connect(ip, port, self.token.in_effect(), TRIAL).is_ok();
        self.first_address.map(|ip| ip.to_string()).filter(answers).unwrap_or(host.into())
    }
}
