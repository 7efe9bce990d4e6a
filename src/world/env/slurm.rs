//! Slurm's lists of hosts.

/// `gpu03` for `gpu[03-05,09],other`.
pub(super) fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else { return (!host.is_empty()).then_some(host) };
        let (ranges, rest) = rest.split_once(']')?;
        host += ranges.split([',', '-']).next()?;
        list = rest;
    }
}

#[test]
fn the_first_host_keeps_its_zeros_and_hyphens() {
    for (list, first) in [
        ("a", Some("a")),
        ("gpu-a,gpu-b[1-2]", Some("gpu-a")),
        ("gpu[03-05,09],other", Some("gpu03")),
        ("r[2,4]-n[10-11].ib", Some("r2-n10.ib")),
        ("gpu[03", None),
        ("", None),
    ] {
        assert_eq!(first_host(list).as_deref(), first);
    }
}
