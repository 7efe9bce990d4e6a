//! Checksums of whole tensors that no rank has whole.
//!
//! A CRC is linear. So each rank can work out its *share* of a tensor's checksum from its own bytes, wherever those
//! lie, and the XOR of all shares is the checksum.

use std::ops::Range;

use crc32fast::Hasher;

use super::memory::Section;
use super::peers::Peers;
use crate::comm::Group;
use crate::error::Result;

/// For each section and each of its tensors, this rank's share of the checksum.
pub(super) type Shares = Vec<Vec<u32>>;

/// A share that is being worked out.
#[derive(Default)]
pub(super) struct Share {
    crc: u32,
    /// The end of the bytes so far, in the whole tensor.
    end: usize,
}

impl Share {
    /// Takes in the `bytes` at a `place` in the tensor, which lies after those so far.
    pub fn add(&mut self, place: Range<usize>, bytes: &[u8]) {
        self.crc = shifted(self.crc, place.end - self.end) ^ crc32fast::hash(bytes);
        self.end = place.end;
    }

    pub fn finish(self, tensor_bytes: usize) -> u32 {
        shifted(self.crc, tensor_bytes - self.end)
    }
}

/// What a checksum contributes to that of a text in which so many more `bytes` follow.
fn shifted(crc: u32, bytes: usize) -> u32 {
    let mut joined = Hasher::new_with_initial(crc);
    joined.combine(&Hasher::new_with_initial_len(0, bytes as u64));
    joined.finalize()
}

/// Joins the ranks' shares into the checksum of each tensor of the `sections`.
pub(super) fn join(peers: &Peers, sections: &[&Section], shares: &Shares) -> Result<Vec<u32>> {
    let (mut shares, mut of_parts) = (shares.iter(), Vec::new());
    for alike in sections.chunk_by(|a, b| a.slice.group == b.slice.group) {
        let mine = Vec::from_iter(shares.by_ref().take(alike.len()).flatten().copied());
        of_parts.extend(xor_over(alike[0].slice.group.as_ref(), &mine)?);
    }
    let of_all_parts = xor_over(peers.tensor_group.as_ref(), &of_parts)?;
    let pipeline_rank = peers.place / peers.stage_size();
    let tensors = sections.iter().flat_map(|it| it.tensors.iter().map(|tensor| (it.owner, tensor)));
    let of_stage = tensors.enumerate().map(|(at, (owner, tensor))| match tensor.is_split() {
        _ if owner != pipeline_rank => 0,
        true => of_all_parts[at],
        false => of_parts[at],
    });
    xor_over(peers.pipeline_group.as_ref(), &Vec::from_iter(of_stage))
}

fn xor_over(group: Option<&Group>, mine: &[u32]) -> Result<Vec<u32>> {
    let Some(group) = group else { return Ok(mine.to_vec()) };
    let mut all = vec![0_i32; mine.len() * group.size()];
    group.all_gather(bytemuck::cast_slice::<_, i32>(mine), &mut all)?;
    let column = |at| all.iter().skip(at).step_by(mine.len()).fold(0, |xor, share| xor ^ share);
    Ok((0..mine.len()).map(|at| column(at).cast_unsigned()).collect())
}
