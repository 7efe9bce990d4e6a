//! The secret that makes a process part of a job.

use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// The variable that holds the token, which may be any text.
pub const TOKEN: &str = "DEVICEMESH_TOKEN";

pub(super) type Proof = [u8; 32];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Token([u8; 32]);

impl Token {
    pub fn of(text: &str) -> Self {
        Self(Sha256::digest(text).into())
    }

    /// The text of a new, random token.
    pub fn draw() -> Result<String> {
        Ok(format!("{:032x}", random_number("a token")?))
    }

    /// A number that only the token's holders can compute, and that does not give the token away.
    pub fn derive(&self, purpose: &str) -> u128 {
        bytemuck::pod_read_unaligned(&self.prove(&[purpose.as_bytes()])[..16])
    }

    pub(super) fn prove(&self, parts: &[&[u8]]) -> Proof {
        self.mac(parts).finalize().into_bytes().into()
    }

    pub(super) fn accepts(&self, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.mac(parts).verify_slice(proof).is_ok()
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        parts.iter().fold(mac, |mac, part| mac.chain_update(part))
    }
}

/// `purpose` completes "cannot draw ...".
pub fn random_number(purpose: &str) -> Result<u128> {
    nonce()
        .map(u128::from_le_bytes)
        .map_err(|cause| Error::system(format_args!("draw {purpose}"), cause))
}

pub(super) fn nonce() -> std::io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
