//! TensorBoard's events: the few fields of TensorFlow's `event.proto` and `summary.proto` that scalars need, each event
//! in a TFRecord.

/// Protocol Buffers' wire types.
const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const DELIMITED: u8 = 2;
const FIXED_32: u8 = 5;

/// The event with which a file starts.
pub(super) fn version(time: f64) -> Vec<u8> {
    record(&[wall_time(time), delimited(3, b"brain.Event:2")].concat())
}

pub(super) fn scalars<'a>(
    time: f64,
    step: u64,
    values: impl Iterator<Item = (&'a str, f32)>,
) -> Vec<u8> {
    let value = |(tag, value): (&str, f32)| {
        delimited(
            1,
            &[delimited(1, tag.as_bytes()), field(2, FIXED_32, &value.to_le_bytes())].concat(),
        )
    };
    let summary = Vec::from_iter(values.flat_map(value));
    record(&[wall_time(time), field(2, VARINT, &varint(step)), delimited(5, &summary)].concat())
}

fn wall_time(time: f64) -> Vec<u8> {
    field(1, FIXED_64, &time.to_le_bytes())
}

fn field(number: u8, wire_type: u8, contents: &[u8]) -> Vec<u8> {
    [&[number << 3 | wire_type], contents].concat()
}

fn delimited(number: u8, contents: &[u8]) -> Vec<u8> {
    field(number, DELIMITED, &[&varint(contents.len() as u64), contents].concat())
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// The length and the contents, each followed by its masked checksum.
fn record(contents: &[u8]) -> Vec<u8> {
    let checked = |bytes: &[u8]| {
        let masked = crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
        [bytes, &masked.to_le_bytes()].concat()
    };
    [checked(&(contents.len() as u64).to_le_bytes()), checked(contents)].concat()
}
