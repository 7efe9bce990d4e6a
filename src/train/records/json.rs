//! Streaming the records of JSON Lines, or of a JSON array.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;

use super::nan::NanAsNull;
use super::{Fields, Located, Position, Record};
use crate::error::{Error, Result, ensure, error};
use crate::train::tokenizer::MAX_TEXT_MIB;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// It ends after the first error.
pub(in crate::train) struct JsonRecords {
    input: Counted,
    size: u64,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Outside,
    /// In an array, after one of its records.
    InArray,
    Failed,
}

/// A reader that knows where its last byte lies.
struct Counted {
    reader: BufReader<File>,
    bytes: u64,
    line: u64,
    column: u64,
    /// Whether the last byte ended a line.
    line_ended: bool,
}

impl JsonRecords {
    pub fn new(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let input = Counted {
            reader: BufReader::new(file),
            bytes: 0,
            line: 0,
            column: 0,
            line_ended: true,
        };
        Ok(Self { input, size, state: State::Outside })
    }

    /// Reads up to and with the `{` that opens the next record, and says whether there is one.
    fn find_record(&mut self) -> Result<bool> {
        loop {
            let wanted = match (self.state, self.input.next_visible()?) {
                (State::Outside, None) => return Ok(false),
                (State::Outside, Some(b'{')) => return Ok(true),
                (State::Outside, Some(b'[')) | (State::InArray, Some(b',')) => {
                    match self.input.next_visible()? {
                        Some(b'{') => {
                            self.state = State::InArray;
                            return Ok(true);
                        }
                        Some(b']') => {
                            self.state = State::Outside;
                            continue;
                        }
                        found => ("a record, which is a JSON object,", found),
                    }
                }
                (State::InArray, Some(b']')) => {
                    self.state = State::Outside;
                    continue;
                }
                (State::InArray, found) => ("the array's `,` or `]`", found),
                (_, found) => ("a record, which is a JSON object,", found),
            };
            return Err(match wanted {
                (wanted, None) => error!(Invalid, "the file ends where {wanted} should be"),
                (wanted, Some(byte @ b' '..=b'~')) => {
                    error!(Invalid, "{:?} stands where {wanted} should be", char::from(byte))
                }
                (wanted, Some(byte)) => error!(
                    Invalid,
                    "the byte {byte:#04x} stands where {wanted} should be; the file must be JSON in UTF-8"
                ),
            });
        }
    }

    /// The rest of a record whose `{` has been read. The parser needs no byte beyond an object's end.
    fn read_record(&mut self) -> Result<Record> {
        let mut rest = (&mut self.input).take(MAX_TEXT_MIB << 20);
        let mut parser =
            serde_json::Deserializer::from_reader(b"{".chain(NanAsNull::new(&mut rest)));
        let fields = Fields::deserialize(&mut parser);
        ensure!(fields.is_ok() || rest.limit() > 0, "the record has more than {MAX_TEXT_MIB} MiB");
        Record::new(fields.map_err(|cause| self.malformed(&cause))?)
    }

    fn malformed(&self, cause: &serde_json::Error) -> Error {
        // The parser counts from the record's start.
        let cause = cause.to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        let Counted { line, column, .. } = self.input;
        let hint = if cause.contains("unicode") { "; the file must be in UTF-8" } else { "" };
        error!(
            Invalid,
            "the record is not valid JSON: {cause}, at line {line}, column {column}{hint}"
        )
    }
}

impl Iterator for JsonRecords {
    type Item = Located;

    fn next(&mut self) -> Option<Located> {
        if self.state == State::Failed {
            return None;
        }
        let found = self.find_record().map(|found| found.then_some(())).transpose()?;
        let position = Position::Line(self.input.line);
        let record = found.and_then(|()| self.read_record());
        if record.is_err() {
            self.state = State::Failed;
        }
        Some(Located { position, record, progress: self.input.bytes as f64 / self.size as f64 })
    }
}

impl Counted {
    /// The next byte that is no white space. Files that were joined have a byte-order mark before each part.
    fn next_visible(&mut self) -> Result<Option<u8>> {
        let mut seen = Vec::new();
        loop {
            let mut byte = [0];
            if self.read(&mut byte).map_err(|cause| error!(System, "{cause}"))? == 0 {
                return Ok(seen.first().copied());
            }
            if seen.is_empty() && byte[0].is_ascii_whitespace() {
                continue;
            }
            seen.extend(byte);
            if seen == BYTE_ORDER_MARK {
                seen.clear();
            } else if !BYTE_ORDER_MARK.starts_with(&seen) {
                return Ok(Some(seen[0]));
            }
        }
    }
}

impl Read for Counted {
    /// One byte, which is all that the parser ever asks for.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), Some(&byte)) = (buffer.first_mut(), self.reader.fill_buf()?.first())
        else {
            return Ok(0);
        };
        self.reader.consume(1);
        if std::mem::replace(&mut self.line_ended, byte == b'\n') {
            (self.line, self.column) = (self.line + 1, 0);
        }
        (*slot, self.bytes, self.column) = (byte, self.bytes + 1, self.column + 1);
        Ok(1)
    }
}
