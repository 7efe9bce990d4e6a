//! What a launcher must know to start its ranks. On several hosts, the rendezvous sends it to each.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::net::Token;
use crate::world;

/// One start of all ranks, as it concerns one launcher.
#[derive(Serialize, Deserialize)]
pub(super) struct Attempt {
    pub restarts: usize,
    pub node: usize,
    pub first_rank: usize,
    pub world_size: usize,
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
            first_host,
            port: None,
            token,
        })
    }
}
