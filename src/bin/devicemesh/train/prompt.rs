//! `--prompt`: what the trained model says.

use devicemesh::DataParallel;
use devicemesh::models::Decoder;
use devicemesh::train::ModelFolder;

use super::run::{Outcome, Report};

pub struct Prompt {
    text: String,
    tokens: Vec<u32>,
    stop: Vec<u32>,
}

impl Prompt {
    /// It is made before the training, so that a mistake shows at once.
    pub fn new(text: &str, folder: &ModelFolder, is_question: bool) -> Outcome<Self> {
        let tokenizer = folder.tokenizer()?;
        let tokens = if is_question {
            tokenizer.encode_question(text)
        } else {
            tokenizer.encode_beginning(text)
        };
        let tokens = tokens.map_err(|cause| format!("cannot use --prompt: {cause}"))?;
        let model = folder.config().architecture();
        if !(1..model.positions).contains(&tokens.len()) {
            Err(format!(
                "--prompt has {} tokens, and needs from 1 to {}",
                tokens.len(),
                model.positions - 1
            ))?;
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= model.vocabulary) {
            Err(format!("--prompt has token {token}, but the model has {}", model.vocabulary))?;
        }
        let stop = folder.stop_tokens()?.into_iter().chain(tokenizer.end_token()).collect();
        Ok(Self { text: text.into(), tokens, stop })
    }

    pub fn answer(
        &self,
        decoder: &Decoder,
        model: &impl DataParallel,
        folder: &ModelFolder,
        most: usize,
        report: &Report,
    ) -> Outcome {
        let mut tokens = decoder.generate(model, &self.tokens, most, &self.stop)?;
        tokens.pop_if(|last| self.stop.contains(last));
        if report.prints() {
            let answer = folder.tokenizer()?.decode(&tokens)?;
            report.note(format_args!(
                "prompt: {}\nanswer: {}",
                printable(&self.text),
                printable(&answer)
            ));
        }
        Ok(())
    }
}

/// A user's or a model's text, which can neither drive the terminal nor pass for a line of the program's own.
pub fn printable(text: &str) -> String {
    let show = |letter: char| match letter {
        '\n' => "\n  ".into(),
        _ if letter.is_control() && letter != '\t' => letter.escape_default().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(show).collect()
}
