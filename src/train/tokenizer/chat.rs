//! Which parts of a chat are trained: what each assistant turn adds to its *prompt*, which is the text of the turns before
//! it with the generation prompt.

use std::ops::Range;

use minijinja::Value;

use super::template::Template;
use crate::error::{Result, ensure, error};
use crate::train::records::{Chat, has_role};

/// The most text in all the prompts and answers of one chat.
const MAX_MIB: usize = 1024;

/// The text of one sequence.
pub(super) struct Rendered {
    pub text: String,
    /// Ascending ranges of its bytes.
    pub trained: Vec<Range<usize>>,
}

/// One text for the whole chat, or one for each trained turn if the template rewrites earlier turns.
pub(super) fn render(template: &Template, chat: &Chat) -> Result<Vec<Rendered>> {
    expect_all_shown(template, chat)?;
    let (mut turns, mut bytes) = (Vec::<Rendered>::new(), 0);
    let mut rewrites = false;
    for turn in chat.trained_turns() {
        let prompt = template.render(&chat.messages[..turn], &chat.tools, true)?;
        let text = with_answer(template, &chat.messages[..=turn], &chat.tools, &prompt)?;
        bytes += text.len();
        ensure!(bytes <= MAX_MIB << 20, "its turns, each with those before it, pass {MAX_MIB} MiB");
        rewrites |= turns.last().is_some_and(|earlier| !prompt.starts_with(&earlier.text));
        turns.push(Rendered { trained: Vec::from_iter(Some(prompt.len()..text.len())), text });
    }
    if rewrites {
        return Ok(turns);
    }
    let trained = turns.iter().flat_map(|turn| turn.trained.clone()).collect();
    Ok(Vec::from_iter(turns.pop().map(|last| Rendered { text: last.text, trained })))
}

/// Templates drop in silence what they do not know.
fn expect_all_shown(template: &Template, Chat { messages, tools, .. }: &Chat) -> Result<()> {
    for (index, message) in messages.iter().enumerate() {
        let (number, has_calls) =
            (index + 1, message.get_attr("tool_calls").is_ok_and(|calls| calls.is_true()));
        ensure!(
            !has_calls || template.mentions("tool_calls"),
            "turn {number} has tool_calls, which the model's chat template does not show"
        );
        if !["system", "user", "assistant"].iter().any(|role| has_role(message, role)) {
            let without =
                template.render(&[&messages[..index], &messages[number..]].concat(), tools, false);
            ensure!(
                without.ok() != Some(template.render(messages, tools, false)?),
                "turn {number} has a role that the model's chat template does not show"
            );
        }
    }
    Ok(())
}

/// The `prompt`, followed by what the last of the `messages` adds to it.
fn with_answer(
    template: &Template,
    messages: &[Value],
    tools: &Value,
    prompt: &str,
) -> Result<String> {
    let text = template.render(messages, tools, false)?;
    if text.starts_with(prompt) {
        return Ok(text);
    }
    // Mistral's templates show the system turn only while a user's turn is the last. The model answers a prompt that has
    // it, so that is the prompt to train on, and the answer is found in the chat without it.
    if let [first, earlier @ .., _] = messages
        && has_role(first, "system")
        && let Ok(bare_prompt) = template.render(earlier, tools, true)
        && let Ok(bare_text) = template.render(&messages[1..], tools, false)
        && let Some(answer) = bare_text.strip_prefix(&bare_prompt)
        && text.ends_with(answer)
    {
        return Ok([prompt, answer].concat());
    }
    let shared = prompt.chars().zip(text.chars()).take_while(|(a, b)| a == b).count();
    let [expected, found] =
        [prompt, &text].map(|text| String::from_iter(text.chars().skip(shared).take(40)));
    Err(error!(
        Invalid,
        "in the model's chat template, turn {} does not continue its own prompt: that goes on with {expected:?}, and the turn with {found:?}; if two turns of the assistant follow each other, join them, or else give the model a chat_template.jinja that is made for training",
        messages.len()
    ))
}
