//! The text as tokens, cut into consecutive windows. What is left over at its end is not used.

use std::path::Path;

use devicemesh::candle::candle_core::{self, Device, Tensor};
use devicemesh::{Buffer, DType, DeviceMesh};

use crate::folder::Folder;
use crate::{Outcome, text};

/// Tokenising a text whole takes about 140 times its size in memory.
const MAX_MIB: u64 = 64;

pub struct Windows {
    tokens: Vec<i32>,
    len: usize,
}

impl Windows {
    /// Rank 0 reads the text, and sends its tokens to the others.
    pub fn new(mesh: &DeviceMesh, path: &Path, folder: &Folder, len: usize) -> Outcome<Self> {
        let most = folder.config.positions;
        if len > most {
            Err(format!(
                "--seq-len {len} is more than the model's max_position_embeddings, {most}"
            ))?;
        }
        let tokens = if mesh.rank() == 0 { tokenise(path, folder, len)? } else { Vec::new() };

        let (everyone, device) = (mesh.flatten(0..mesh.ndim())?, mesh.device());
        let mut count = Buffer::from_slice(device, &[tokens.len() as i64])?;
        everyone.group(0)?.broadcast(&mut count, 0)?;
        let mut all = Buffer::zeros(device, DType::I32, count.to_vec::<i64>()?[0] as usize)?;
        if mesh.rank() == 0 {
            all.copy_from(&tokens)?;
        }
        everyone.group(0)?.broadcast(&mut all, 0)?;
        Ok(Self { tokens: all.to_vec()?, len })
    }

    pub fn count(&self) -> usize {
        self.tokens.len() / self.len
    }

    /// The chosen windows without their last tokens, and without their first.
    pub fn batch(&self, chosen: &[usize], device: &Device) -> candle_core::Result<[Tensor; 2]> {
        let from = |first: usize| {
            let window = |index: &usize| &self.tokens[index * self.len + first..][..self.len - 1];
            let tokens = chosen.iter().flat_map(window).map(|token| token.cast_unsigned());
            Tensor::from_iter(tokens, device)?.reshape((chosen.len(), ()))
        };
        Ok([from(0)?, from(1)?])
    }
}

fn tokenise(path: &Path, folder: &Folder, len: usize) -> Outcome<Vec<i32>> {
    let (tokenizer, vocabulary) = (folder.tokenizer()?, folder.config.vocabulary);
    let tokens = text::read(path, MAX_MIB).and_then(|text| {
        let encoded = tokenizer.encode_fast(text, false).map_err(|cause| cause.to_string())?;
        let tokens = encoded.get_ids();
        if tokens.len() < len {
            Err(format!(
                "it has {} tokens, and one window of --seq-len takes {len}",
                tokens.len()
            ))?;
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Err(format!("the tokenizer gives token {token}, but the model has {vocabulary}"))?;
        }
        Ok(tokens.iter().map(|token| token.cast_signed()).collect())
    });
    Ok(tokens.map_err(|cause| format!("cannot train on {path:?}: {cause}"))?)
}
