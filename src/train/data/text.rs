//! A text file, whose tokens every rank keeps in memory.

use std::path::Path;

use super::pieces::tokenise_text;
use super::{unknown_token, unusable};
use crate::error::Result;
use crate::train::tokenizer::MAX_TEXT_MIB;
use crate::train::{ModelFolder, Tokenizer};
use crate::{Buffer, DType, DeviceMesh};

/// Reads texts for all ranks. The mesh's first rank tokenises them, and sends the tokens to the others.
pub(super) struct TextReader<'a> {
    folder: &'a ModelFolder,
    everyone: DeviceMesh,
    tokenizer: Option<Tokenizer>,
}

impl<'a> TextReader<'a> {
    pub fn new(mesh: &DeviceMesh, folder: &'a ModelFolder) -> Result<Self> {
        Ok(Self { folder, everyone: mesh.flatten(0..mesh.ndim())?, tokenizer: None })
    }

    /// It is a collective.
    pub fn read(&mut self, path: &Path) -> Result<Vec<u32>> {
        let everyone = self.everyone.group(0)?.clone();
        let tokens = if everyone.rank() == 0 { self.tokenise(path) } else { Ok(Vec::new()) };

        // All ranks learn of a failure, so that none waits for the tokens.
        let mine = tokens.as_ref().map(Vec::len).map_err(Clone::clone);
        let counts = self.everyone.world().meet(everyone.ranks(), "read a text", &mine)?;
        let (count, tokens) = (counts.into_iter().sum::<Result<usize>>()?, tokens?);
        let mut all = Buffer::zeros(everyone.device(), DType::I32, count)?;
        if everyone.rank() == 0 {
            all.copy_from(bytemuck::cast_slice::<_, i32>(&tokens))?;
        }
        everyone.broadcast(&mut all, 0)?;
        Ok(all.to_vec()?.into_iter().map(i32::cast_unsigned).collect())
    }

    fn tokenise(&mut self, path: &Path) -> Result<Vec<u32>> {
        if path.metadata().is_ok_and(|file| file.len() > MAX_TEXT_MIB << 20) {
            let fault = format!(
                "the limit is {MAX_TEXT_MIB} MiB for a text; `devicemesh tokenize` makes a token file of a larger one"
            );
            return Err(unusable(path, fault));
        }
        let build = || self.folder.tokenizer_files_at_hand()?.build_for_windows();
        let (tokenizer, mut tokens) = (self.tokenizer.take().map_or_else(build, Ok)?, Vec::new());
        tokenise_text(path, self.tokenizer.insert(tokenizer), &mut |_| (), |piece| {
            tokens.extend(piece);
            Ok(())
        })?;
        match unknown_token(&tokens, self.folder.config().architecture().vocabulary) {
            Some(fault) => Err(unusable(path, fault)),
            None => Ok(tokens),
        }
    }
}
