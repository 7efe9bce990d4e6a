//! Counts, sizes and speeds as people type them.

use parse_size::parse_size;

/// `7e9`, `7B`, `135M` or `7,000,000,000`.
pub fn count(text: &str) -> Result<u64, String> {
    let (mut groups, mut plain) = (text.trim().split(',').skip(1), text.trim().replace(',', ""));
    if plain.ends_with(['b', 'B']) && !plain[..plain.len() - 1].ends_with(char::is_alphabetic) {
        plain.replace_range(plain.len() - 1.., "G");
    }
    let is_a_count = groups.all(|digits| digits.len() == 3) && !plain.ends_with(['b', 'B', 'i']);
    let count =
        parse_size(&plain).ok().filter(|count| is_a_count && (1..=10_u64.pow(15)).contains(count));
    count.ok_or("expected a count from 1 to 1e15, such as 7e9, 7B or 1.5B".into())
}

/// `80GB` and `80G` are powers of 1000, and `80 GiB` of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    match parse_size(text.trim()) {
        Ok(1..) if text.trim().parse::<f64>().is_ok() => Err("it needs a unit, as in 80GiB".into()),
        size => size.map_err(|_| "expected a size, such as 80GiB or 80GB".into()),
    }
}

/// Bytes a second, from `25GB/s`, `200Gbit/s`, `200Gb/s` or `200Gbps`.
pub fn speed(text: &str) -> Result<f64, String> {
    let amount = text.trim().trim_end_matches("/s").trim_end_matches("ps");
    // A bare `100G` is bits to some, and bytes to others.
    let bits = amount.strip_suffix("bit").or(amount.strip_suffix('b')).map(|bits| (bits, 8.0));
    let bytes = bits
        .or(amount.ends_with('B').then_some((amount, 1.0)))
        .and_then(|(text, per_byte)| Some(parse_size(text.trim()).ok()? as f64 / per_byte));
    bytes.filter(|&bytes| bytes > 0.0).ok_or("expected a speed, such as 25GB/s or 200Gbit/s".into())
}

/// With three digits or so, in powers of 1024.
pub fn show(bytes: f64) -> String {
    let power = (bytes.log2() / 10.0).clamp(0.0, 5.0) as usize;
    let value = bytes / 1024_f64.powi(power as i32);
    let decimals = usize::from(power > 0 && value < 100.0);
    format!("{value:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power])
}

/// `7,000,000,000`.
pub fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

#[test]
fn amounts_are_read_as_they_are_meant_or_refused() {
    for text in
        ["7B", "7b", "7e9", "7 B", "7G", "7000M", "7.0B", "7,000,000,000", "7_000_000_000", " 7E9 "]
    {
        assert_eq!(count(text), Ok(7_000_000_000), "{text}");
    }
    for text in ["", "B", "0", "-7B", "1,5B", "7GB", "7GiB", "1e30", "nan", "é"] {
        assert!(count(text).is_err(), "{text}");
    }
    assert_eq!(
        ["80GB", "80 gb", "80 GiB", "0"].map(size),
        [80_000_000_000, 80_000_000_000, 80 << 30, 0].map(Ok)
    );
    assert!(
        size("81920").is_err()
            && speed("100G").is_err()
            && speed("0").is_err()
            && speed("25").is_err()
    );
    assert_eq!(
        ["25GB/s", "25 GBps", "200Gbit/s", "200 Gb/s", "200Gbps"].map(speed),
        [25e9; 5].map(Ok)
    );
}
