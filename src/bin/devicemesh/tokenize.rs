//! `devicemesh tokenize`

use std::path::PathBuf;

use devicemesh::train::{Tokenizer, write_token_file};

use crate::Result;
use crate::amounts::grouped;
use crate::train::{DEFAULT_MODEL, Tokenising};

#[derive(clap::Args)]
pub struct Args {
    /// The model whose tokenizer is used: a folder, or an id on the Hugging Face Hub
    #[arg(long, alias = "tokenizer", value_name = "ID_OR_FOLDER", default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// Texts of any size, or records with a "text" in JSON Lines, JSON or Parquet
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// A new token file, in llm.c's format
    #[arg(long, value_name = "FILE.bin")]
    out: PathBuf,
}

impl Args {
    pub fn run(self) -> Result<String> {
        let (tokenizer, mut shown) = (Tokenizer::open(&self.model)?, Tokenising::new());
        let count = write_token_file(&self.out, &self.data, &tokenizer, |it| shown.show(it))?;
        Ok(format!("{:?} has {} tokens\n", self.out, grouped(count)))
    }
}
