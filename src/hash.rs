//! A hash that is the same in every process and every release, which the standard library's is not.

/// 64-bit FNV-1a. Initial weights depend on it, so it must never change.
pub(crate) fn stable_hash(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

#[test]
fn matches_the_published_vector() {
    assert_eq!(stable_hash(b"foobar"), 0x8594_4171_f739_67e8);
}
