//! Records as people have them, in JSON or Parquet, and the three kinds that they come down to.

mod json;
mod nan;
mod parquet;
mod turns;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::{Deserialize, Serialize};

pub(super) use self::json::JsonRecords;
pub(super) use self::parquet::ParquetRecords;
pub(super) use self::turns::has_role;
use crate::error::{Result, ensure, error};

/// A record, or what is wrong with it, and its place in its file, such as "line 3".
pub(super) struct Located {
    pub position: Position,
    pub record: Result<Record>,
    /// The share of the file that has been read.
    pub progress: f64,
}

#[derive(Clone, Copy)]
pub(super) enum Position {
    Line(u64),
    Row(u64),
}

/// Checkpoints keep a hash of its JSON, so that must never change.
#[derive(Serialize)]
pub(super) enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
}

#[derive(Serialize)]
pub(super) struct Chat {
    /// Maps with a `role`, a `content`, and whatever else a template may look for.
    pub messages: Vec<Value>,
    /// A list, or none.
    pub tools: Value,
    /// How many of the messages only set the scene.
    untrained: usize,
}

/// The fields that have a meaning. One that is null counts as absent, since a table has all its columns in each row.
#[derive(Deserialize)]
struct Fields {
    messages: Option<Value>,
    conversations: Option<Value>,
    tools: Option<Value>,
    prompt: Option<Value>,
    completion: Option<Value>,
    instruction: Option<Value>,
    input: Option<Value>,
    output: Option<Value>,
    text: Option<Value>,
}

const FIELDS: [&str; 9] = [
    "messages",
    "conversations",
    "tools",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "text",
];
const FORMS: &str = r#""messages", "conversations", "prompt" and "completion", "instruction" and "output", or "text""#;

impl Record {
    pub fn from_json(json: &str) -> Result<Self> {
        ensure!(json.trim_start().starts_with('{'), "a record is a JSON object");
        Self::new(serde_json::from_str(json).map_err(|cause| error!(Invalid, "{cause}"))?)
    }

    /// A record often has its contents in several forms. The one with the most structure counts.
    fn new(fields: Fields) -> Result<Self> {
        let tools = fields.tools.clone();
        let chat = |messages, untrained| {
            Chat::new(messages, list_of_tools(tools)?, untrained).map(Self::Chat)
        };
        match fields {
            Fields { messages: Some(list), .. } => chat(turns::read("messages", &list)?, 0),
            Fields { conversations: Some(list), .. } => {
                chat(turns::read("conversations", &list)?, 0)
            }
            Fields { prompt: Some(prompt), completion: Some(completion), .. } => {
                if prompt.kind() != ValueKind::Seq {
                    let (prompt, completion) =
                        (text("prompt", &prompt)?, text("completion", &completion)?);
                    return Ok(Self::Completion { prompt, completion });
                }
                let mut messages = turns::read("prompt", &prompt)?;
                let untrained = messages.len();
                match completion.as_str() {
                    Some(answer) => messages.push(turns::new("assistant", answer)),
                    None => messages.extend(turns::read("completion", &completion)?),
                }
                chat(messages, untrained)
            }
            Fields { instruction: Some(instruction), input, output: Some(output), .. } => {
                let mut question = text("instruction", &instruction)?;
                let input = input.map(|input| text("input", &input)).transpose()?;
                if let Some(input) = input.filter(|input| !input.is_empty()) {
                    question = format!("{question}\n\n{input}");
                }
                let answer = text("output", &output)?;
                chat(vec![turns::new("user", &question), turns::new("assistant", &answer)], 0)
            }
            Fields { text: Some(value), .. } => text("text", &value).map(Self::Text),
            Fields { prompt: Some(_), .. } => {
                Err(error!(Invalid, r#"it has a "prompt" and no "completion""#))
            }
            Fields { instruction: Some(_), .. } => {
                Err(error!(Invalid, r#"it has an "instruction" and no "output""#))
            }
            Fields { completion: Some(_), .. } => {
                Err(error!(Invalid, r#"it has a "completion" and no "prompt""#))
            }
            Fields { output: Some(_), .. } => {
                Err(error!(Invalid, r#"it has an "output" and no "instruction""#))
            }
            _ => Err(error!(Invalid, "a record needs {FORMS}")),
        }
    }

    /// Its contents in one spelling.
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

impl Chat {
    fn new(messages: Vec<Value>, tools: Value, untrained: usize) -> Result<Self> {
        let chat = Self { messages, tools, untrained };
        ensure!(
            chat.trained_turns().next().is_some(),
            "it has no assistant turn that answers another turn, so there is nothing to train"
        );
        Ok(chat)
    }

    pub fn question(text: &str) -> Self {
        Self { messages: vec![turns::new("user", text)], tools: ().into(), untrained: 1 }
    }

    /// The indices of the assistant's turns. A greeting that opens the chat has no prompt, and is left out, as is a turn to
    /// which OpenAI's `weight` gives 0.
    pub fn trained_turns(&self) -> impl Iterator<Item = usize> {
        let turns = self.untrained.max(1)..self.messages.len();
        let is_weightless =
            |turn: &Value| turn.get_attr("weight").is_ok_and(|it| it.is_number() && !it.is_true());
        turns.filter(move |&turn| {
            has_role(&self.messages[turn], "assistant") && !is_weightless(&self.messages[turn])
        })
    }
}

impl std::fmt::Display for Position {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Row(row) => write!(f, "row {row}"),
        }
    }
}

/// Tables often have the list as a text of JSON. An empty one is none.
fn list_of_tools(tools: Option<Value>) -> Result<Value> {
    let tools = match tools.as_ref().and_then(Value::as_str) {
        Some("") => None,
        Some(json) => serde_json::from_str(json)
            .map_err(|cause| error!(Invalid, r#""tools" is not JSON: {cause}"#))?,
        None => tools,
    };
    match tools {
        Some(tools) if tools.kind() != ValueKind::Seq => {
            Err(error!(Invalid, r#""tools" is {}, and not a list"#, describe(&tools)))
        }
        tools => Ok(tools.filter(Value::is_true).into()),
    }
}

fn text(field: &str, value: &Value) -> Result<String> {
    let text = value.as_str().filter(|_| value.kind() == ValueKind::String).map(String::from);
    text.ok_or_else(|| error!(Invalid, "{field:?} is {}, and not a text", describe(value)))
}

/// A value's type, in JSON's words.
fn describe(value: &Value) -> &'static str {
    match value.kind() {
        ValueKind::Undefined => "missing",
        ValueKind::None => "null",
        ValueKind::Bool => "true or false",
        ValueKind::Number => "a number",
        ValueKind::String => "a text",
        ValueKind::Seq => "a list",
        ValueKind::Map => "an object",
        _ => "binary",
    }
}
