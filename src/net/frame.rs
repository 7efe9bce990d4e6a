//! A message is a `u32` length, then that many bytes of postcard.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for a note of 16 KiB from each rank of the largest job.
const MAX_MESSAGE: u32 = 1 << 28;

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&frame)
}

/// Whether [`receive`] would need no more than these bytes.
pub fn is_complete(bytes: &[u8]) -> bool {
    bytes.split_first_chunk().is_some_and(|(length, body)| {
        let length = u32::from_le_bytes(*length);
        length > MAX_MESSAGE || body.len() >= length as usize
    })
}

/// Memory is allocated as the bytes arrive, so a false length cannot exhaust it.
pub fn receive<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let (mut length, mut body) = ([0; 4], Vec::new());
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!("a message of {length} bytes exceeds {MAX_MESSAGE}")));
    }
    if stream.take(length.into()).read_to_end(&mut body)? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&body).map_err(io::Error::other)
}
