//! A text as tokens, cut into windows.

use std::path::Path;

use super::ModelFolder;
use crate::data::read_text;
use crate::error::{Result, ensure, error};
use crate::{Buffer, DType, DeviceMesh};

/// Tokenising a text whole takes about 140 times its size in memory.
const MAX_MIB: u64 = 64;

/// The tokens of a text file of at most 64 MiB, in consecutive windows. What is left over at its end is not used.
#[derive(Clone, Debug)]
pub struct Windows {
    tokens: Vec<u32>,
    len: usize,
}

impl Windows {
    /// Windows of `len` tokens. It is a collective: the mesh's first rank reads the text, and sends its tokens to the others.
    pub fn new(
        mesh: &DeviceMesh,
        path: impl AsRef<Path>,
        folder: &ModelFolder,
        len: usize,
    ) -> Result<Self> {
        let most = folder.config().architecture().positions;
        ensure!(len > 0, "a window needs at least one token");
        ensure!(
            len <= most,
            "a window of {len} tokens is more than the model's max_position_embeddings, {most}"
        );
        let (everyone, device) = (mesh.flatten(0..mesh.ndim())?, mesh.device());
        let everyone = everyone.group(0)?;
        let path = path.as_ref();
        let tokens =
            if everyone.rank() == 0 { tokenise(path, folder, len) } else { Ok(Vec::new()) };

        // All ranks learn of a failure, so that none waits for the tokens.
        let mine = tokens.as_ref().map(Vec::len).map_err(Clone::clone);
        let counts = mesh.world().meet(everyone.ranks(), "read a text", &mine)?;
        let (count, tokens) = (counts.into_iter().sum::<Result<usize>>()?, tokens?);
        let mut all = Buffer::zeros(device, DType::I32, count)?;
        if everyone.rank() == 0 {
            all.copy_from(bytemuck::cast_slice::<_, i32>(&tokens))?;
        }
        everyone.broadcast(&mut all, 0)?;
        Ok(Self { tokens: all.to_vec()?.into_iter().map(i32::cast_unsigned).collect(), len })
    }

    /// The number of windows, which is at least one.
    pub fn count(&self) -> usize {
        self.tokens.len() / self.len
    }

    /// The tokens of one window.
    pub fn get(&self, index: usize) -> Option<&[u32]> {
        self.tokens.chunks_exact(self.len).nth(index)
    }
}

fn tokenise(path: &Path, folder: &ModelFolder, len: usize) -> Result<Vec<u32>> {
    let tokens = folder.tokenizer()?.encode(&read_text(path, MAX_MIB)?)?;
    let (count, vocabulary) = (tokens.len(), folder.config().architecture().vocabulary);
    let fault = match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        _ if count < len => format!("it has {count} tokens, and one window takes {len}"),
        Some(token) => format!("the tokenizer gives token {token}, but the model has {vocabulary}"),
        None => return Ok(tokens),
    };
    Err(error!(BadFile, "cannot train on {path:?}: {fault}"))
}
