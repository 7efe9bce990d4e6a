//! Requests as bytes: an opcode, then a body of little-endian numbers and blobs.
//!
//! A blob is a `u64` length and that many bytes. Replies carry no tag; they come in request order.
//! These are only requests that the store of PyTorch 2.4 has too.

/// What a client sends first, to show that it is a store's client.
const MAGIC: u32 = 0x3C85_F7CE;

/// PyTorch's limits, so that what works with our server works with torchrun's.
pub(super) const MAX_KEY: usize = 8 << 10;
pub(super) const MAX_VALUE: usize = 8 << 20;

/// The reply to [`Request::Wait`].
pub(super) const KEY_EXISTS: u8 = 0;
/// The reply to [`Request::CancelWait`].
pub(super) const WAIT_CANCELLED: u8 = 1;

mod opcode {
    pub const VALIDATE: u8 = 0;
    pub const SET: u8 = 1;
    pub const COMPARE_SET: u8 = 2;
    pub const GET: u8 = 3;
    pub const ADD: u8 = 4;
    pub const WAIT: u8 = 6;
    pub const CANCEL_WAIT: u8 = 12;
}

/// A key as it travels: PyTorch's clients put a slash before each.
pub(super) fn wire_key(key: &str) -> Vec<u8> {
    format!("/{key}").into_bytes()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request<'a> {
    /// Opens every connection. No reply.
    Validate,
    /// No reply.
    Set { key: &'a [u8], value: &'a [u8] },
    /// Replies with the blob now held. A missing key matches an empty `expected`.
    CompareSet { key: &'a [u8], expected: &'a [u8], desired: &'a [u8] },
    /// Replies with a blob. The key must exist.
    Get { key: &'a [u8] },
    /// Replies with the `i64` sum, which is stored as decimal text.
    Add { key: &'a [u8], amount: i64 },
    /// Replies once the key exists.
    Wait { key: &'a [u8] },
    /// Always replies, possibly after the reply to the wait that it came too late to cancel.
    CancelWait,
}

/// Why some bytes are not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ParseError {
    /// More bytes may make them one.
    Incomplete,
    Malformed,
}

impl<'a> Request<'a> {
    pub fn encode(self, out: &mut Vec<u8>) {
        match self {
            Self::Validate => {
                out.push(opcode::VALIDATE);
                out.extend(MAGIC.to_le_bytes());
            }
            Self::Set { key, value } => {
                out.push(opcode::SET);
                put_blob(out, key);
                put_blob(out, value);
            }
            Self::CompareSet { key, expected, desired } => {
                out.push(opcode::COMPARE_SET);
                put_blob(out, key);
                put_blob(out, expected);
                put_blob(out, desired);
            }
            Self::Get { key } => {
                out.push(opcode::GET);
                put_blob(out, key);
            }
            Self::Add { key, amount } => {
                out.push(opcode::ADD);
                put_blob(out, key);
                out.extend(amount.to_le_bytes());
            }
            Self::Wait { key } => {
                out.push(opcode::WAIT);
                out.extend(ONE_KEY);
                put_blob(out, key);
            }
            Self::CancelWait => out.push(opcode::CANCEL_WAIT),
        }
    }

    /// The request that `bytes` start with, and what follows it. Allocates nothing.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), ParseError> {
        let mut body = Cursor(bytes);
        let request = match u8::from_le_bytes(body.array()?) {
            opcode::VALIDATE if body.array()? == MAGIC.to_le_bytes() => Self::Validate,
            opcode::SET => Self::Set { key: body.blob(MAX_KEY)?, value: body.blob(MAX_VALUE)? },
            opcode::COMPARE_SET => Self::CompareSet {
                key: body.blob(MAX_KEY)?,
                expected: body.blob(MAX_VALUE)?,
                desired: body.blob(MAX_VALUE)?,
            },
            opcode::GET => Self::Get { key: body.blob(MAX_KEY)? },
            opcode::ADD => {
                Self::Add { key: body.blob(MAX_KEY)?, amount: i64::from_le_bytes(body.array()?) }
            }
            opcode::WAIT if body.array()? == ONE_KEY => Self::Wait { key: body.blob(MAX_KEY)? },
            opcode::CANCEL_WAIT => Self::CancelWait,
            _ => return Err(ParseError::Malformed),
        };
        Ok((request, body.0))
    }
}

/// A wait carries a counted list of keys, and ours always have one.
const ONE_KEY: [u8; 8] = 1u64.to_le_bytes();

pub(super) fn put_blob(out: &mut Vec<u8>, blob: &[u8]) {
    out.extend((blob.len() as u64).to_le_bytes());
    out.extend_from_slice(blob);
}

/// The length that a blob's header announces, unless it is above `limit`.
pub(super) fn blob_len(header: [u8; 8], limit: usize) -> Option<usize> {
    usize::try_from(u64::from_le_bytes(header)).ok().filter(|&len| len <= limit)
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        let (array, rest) = self.0.split_first_chunk().ok_or(ParseError::Incomplete)?;
        self.0 = rest;
        Ok(*array)
    }

    fn blob(&mut self, limit: usize) -> Result<&'a [u8], ParseError> {
        let len = blob_len(self.array()?, limit).ok_or(ParseError::Malformed)?;
        self.0.split_off(..len).ok_or(ParseError::Incomplete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requests() -> [Request<'static>; 7] {
        let key = b"/key";
        [
            Request::Validate,
            Request::Set { key, value: b"value" },
            Request::CompareSet { key, expected: b"", desired: b"new" },
            Request::Get { key },
            Request::Add { key, amount: -3 },
            Request::Wait { key },
            Request::CancelWait,
        ]
    }

    #[test]
    fn whatever_parses_encodes_to_the_same_bytes() {
        let encoded = |request: Request<'_>| {
            let mut bytes = Vec::new();
            request.encode(&mut bytes);
            bytes
        };
        crate::net::fuzz::parser(requests().map(encoded).into(), |bytes| {
            let Ok((request, rest)) = Request::parse(bytes) else { return false };
            assert_eq!([&encoded(request)[..], rest].concat(), bytes);
            true
        });
    }

    #[test]
    fn a_request_parses_once_its_last_byte_is_there() {
        for request in requests() {
            let mut bytes = Vec::new();
            request.encode(&mut bytes);
            for len in 0..bytes.len() {
                assert_eq!(Request::parse(&bytes[..len]), Err(ParseError::Incomplete));
            }
            bytes.extend(b"next");
            assert_eq!(Request::parse(&bytes), Ok((request, &b"next"[..])));
        }
    }

    #[test]
    fn a_wait_has_the_bytes_that_pytorch_sends() {
        let mut bytes = Vec::new();
        Request::Wait { key: &wire_key("k") }.encode(&mut bytes);
        assert_eq!(bytes, b"\x06\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0/k");
    }

    #[test]
    fn an_oversized_blob_is_refused_by_its_header() {
        let bytes = [&[opcode::GET][..], &(MAX_KEY as u64 + 1).to_le_bytes()].concat();
        assert_eq!(Request::parse(&bytes), Err(ParseError::Malformed));
    }
}
