//! Which member relays or sums for which, so that few bytes cross between hosts. This does no I/O.

use std::collections::HashMap;
use std::ops::Range;

pub(super) struct Routes {
    pub me: usize,
    /// The host of each member.
    hosts: Vec<usize>,
    /// The members on each host.
    residents: HashMap<usize, Vec<usize>>,
    /// The largest power of two such that each aligned run of so many members shares a host. Such a *block*
    /// is a subtree of the sum, so adding it up first changes no bit of the result.
    pub block: usize,
}

impl Routes {
    pub fn new(hosts: Vec<usize>, me: usize) -> Self {
        let mut residents = HashMap::<_, Vec<_>>::new();
        for (member, &host) in hosts.iter().enumerate() {
            residents.entry(host).or_default().push(member);
        }
        let borders = (1..hosts.len()).filter(|&member| hosts[member] != hosts[member - 1]);
        let block = 1 << borders.map(usize::trailing_zeros).min().unwrap_or(0);
        Self { me, hosts, residents, block }
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    /// The member that gets the piece of `owner` first on the host of `member`, and passes it on
    /// there.
    pub fn relay(&self, owner: usize, member: usize) -> usize {
        let there = &self.residents[&self.hosts[member]];
        if self.hosts[owner] == self.hosts[member] { owner } else { there[owner % there.len()] }
    }

    /// The other members on this host.
    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.residents[&self.hosts[self.me]].iter().copied().filter(|&member| member != self.me)
    }

    /// One member of each other host: those to whom this member sends its piece.
    pub fn relays(&self) -> impl Iterator<Item = usize> {
        self.residents
            .values()
            .map(|there| self.relay(self.me, there[0]))
            .filter(|&it| it != self.me)
    }
}

/// The member of `block` that adds up the block's terms of the piece of `owner`.
pub(super) fn collector(owner: usize, block: &Range<usize>) -> usize {
    if block.contains(&owner) { owner } else { block.start + owner % block.len() }
}

#[test]
fn a_block_never_straddles_two_hosts() {
    let cases: [(&[usize], _); 5] = [
        (&[0, 0, 0, 0, 1, 1, 1, 1], 4),
        (&[0, 0, 0, 0, 1], 4),
        (&[0, 0, 0, 0, 0, 0, 1, 1], 2),
        (&[0, 0, 0, 1, 1, 1], 1),
        (&[0, 1, 0, 1], 1),
    ];
    for (hosts, block) in cases {
        assert_eq!(Routes::new(hosts.into(), 0).block, block, "{hosts:?}");
    }
}
