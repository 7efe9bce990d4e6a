//! For a gap in a table, Python's `json.dumps` writes `NaN`, which is not JSON.

use std::io::{self, Read};

/// Passes JSON on a byte at a time, with `null` for each `NaN` outside its strings.
pub(super) struct NanAsNull<R> {
    json: R,
    state: State,
    /// What is left of a `null`.
    rest: &'static [u8],
}

#[derive(Clone, Copy)]
enum State {
    Outside,
    InString,
    AfterBackslash,
}

impl<R> NanAsNull<R> {
    pub fn new(json: R) -> Self {
        Self { json, state: State::Outside, rest: &[] }
    }
}

impl<R: Read> Read for NanAsNull<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(slot) = buffer.get_mut(..1) else { return Ok(0) };
        if !self.rest.is_empty() {
            return self.rest.read(slot);
        }
        if self.json.read(slot)? == 0 {
            return Ok(0);
        }
        match (self.state, slot[0]) {
            (State::Outside, b'"') | (State::AfterBackslash, _) => self.state = State::InString,
            (State::InString, b'"') => self.state = State::Outside,
            (State::InString, b'\\') => self.state = State::AfterBackslash,
            // Any other word with this letter is an error, so nothing that is read here is missed.
            (State::Outside, b'N') => {
                let mut next = [0; 2];
                if self.json.read_exact(&mut next).is_ok() && next == *b"aN" {
                    (slot[0], self.rest) = (b'n', b"ull");
                }
            }
            _ => {}
        }
        Ok(1)
    }
}
