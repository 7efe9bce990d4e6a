//! Cuts a stream, which arrives in arbitrary chunks, into what can be shown without mixing.

/// The most that is held back of a line that has not ended.
const MAX_LINE: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    /// Whole lines, or a part of one that is too long to hold back.
    Text(&'a [u8]),
    /// What came before a lone `\r`.
    Status(&'a [u8]),
}

pub(super) struct Splitter {
    /// What goes before each line.
    prefix: String,
    /// Whether a lone `\r` ends a status. If not, it is a byte like any other.
    statuses: bool,
    /// An unfinished line, or the last status, which a `\n` would yet turn into a line.
    held: Vec<u8>,
    /// Whether the start of the unfinished line has been shown already.
    inside_line: bool,
}

impl Splitter {
    pub fn new(prefix: String, statuses: bool) -> Self {
        Self { prefix, statuses, held: Vec::new(), inside_line: false }
    }

    pub fn push(&mut self, bytes: &[u8], mut show: impl FnMut(Piece<'_>)) {
        if self.statuses {
            let joined = |&a: &u8, &b: &u8| a != b'\n' && (a != b'\r' || b == b'\n');
            return bytes.chunk_by(joined).for_each(|part| self.append(part, &mut show));
        }
        // All the whole lines go as one piece, which is one write.
        let end = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        self.append(&bytes[..end], &mut show);
        self.append(&bytes[end..], &mut show);
    }

    /// Completes a last line that has no newline.
    pub fn finish(mut self, show: impl FnMut(Piece<'_>)) {
        if !self.held.is_empty() && self.status().is_none() {
            self.push(b"\n", show);
        }
    }

    fn append(&mut self, part: &[u8], show: &mut impl FnMut(Piece<'_>)) {
        if self.status().is_some() {
            match part {
                // What looked like a status was a line after all, whose `\r\n` came in two chunks.
                b"\n" => show(Piece::Status(b"")),
                _ => self.held.clear(),
            }
        }
        self.held.extend_from_slice(part);
        if let Some(status) = self.status() {
            show(Piece::Status(status));
        } else if self.held.ends_with(b"\n") || self.held.len() > MAX_LINE {
            show(Piece::Text(&self.take_with_prefixes()));
        }
    }

    fn take_with_prefixes(&mut self) -> Vec<u8> {
        let held = std::mem::take(&mut self.held);
        if self.prefix.is_empty() {
            return held;
        }
        let mut text = Vec::new();
        for line in held.split_inclusive(|&byte| byte == b'\n') {
            if !self.inside_line {
                text.extend_from_slice(self.prefix.as_bytes());
            }
            text.extend_from_slice(line);
            self.inside_line = !line.ends_with(b"\n");
        }
        text
    }

    fn status(&self) -> Option<&[u8]> {
        if self.statuses { self.held.strip_suffix(b"\r") } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pieces of `chunks`, with statuses in brackets.
    fn split(statuses: bool, chunks: &[&str]) -> Vec<String> {
        let mut pieces = Vec::new();
        let mut show = |piece: Piece<'_>| {
            pieces.push(match piece {
                Piece::Text(text) => String::from_utf8_lossy(text).into(),
                Piece::Status(status) => format!("[{}]", String::from_utf8_lossy(status)),
            });
        };
        let mut splitter = Splitter::new(String::new(), statuses);
        chunks.iter().for_each(|chunk| splitter.push(chunk.as_bytes(), &mut show));
        splitter.finish(&mut show);
        pieces
    }

    #[test]
    fn only_whole_lines_come_out() {
        assert_eq!(split(false, &["a", "b\nc\rd\ne", "f\r"]), ["ab\nc\rd\n", "ef\r\n"]);
    }

    #[test]
    fn a_lone_return_ends_a_status() {
        let pieces = split(true, &["1", "%\r2%\rline\r\n", "\r", "3%\r"]);
        assert_eq!(pieces, ["[1%]", "[2%]", "line\r\n", "[]", "[3%]"]);
    }

    #[test]
    fn a_line_ending_that_arrives_in_halves_loses_nothing() {
        assert_eq!(split(true, &["line\r", "\n"]), ["[line]", "[]", "line\r\n"]);
    }

    #[test]
    fn an_endless_line_is_not_held_for_ever() {
        let half = "x".repeat(MAX_LINE / 2 + 1);
        let lengths: Vec<_> = split(false, &[&half, &half, "y"]).iter().map(String::len).collect();
        assert_eq!(lengths, [MAX_LINE + 2, 2]);
    }
}
