//! Hashes that are the same in every process and every release, which the standard library's are not.

/// 64-bit FNV-1a. Initial weights depend on it, so it must never change.
pub(crate) fn stable_hash(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// The SplitMix64 generator's output at any index. It must never change either.
#[inline]
pub(crate) fn random(key: u64, index: u64) -> u64 {
    let x = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[test]
fn matches_the_published_vector() {
    assert_eq!(stable_hash(b"foobar"), 0x8594_4171_f739_67e8);
}
