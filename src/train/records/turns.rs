//! The turns of a chat, in OpenAI's spelling or ShareGPT's, as the messages that a chat template takes.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::{describe, text};
use crate::error::{Result, ensure, error};

/// A chat is rendered once for each of the assistant's turns.
const MAX_TURNS: usize = 4096;

/// Each role, and ShareGPT's names for it. Many templates drop a turn with any other role in silence.
const ROLES: [(&str, &[&str]); 6] = [
    ("system", &[]),
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "bard", "bing", "model"]),
    ("tool", &["observation"]),
    ("developer", &[]),
    ("ipython", &[]),
];

pub(super) fn new(role: &str, content: &str) -> Value {
    Value::from_pairs([("role", role), ("content", content)])
}

pub(in crate::train) fn has_role(message: &Value, role: &str) -> bool {
    field(message, "role").as_str() == Some(role)
}

/// The messages of the `list` in the field with this `name`.
pub(super) fn read(name: &str, list: &Value) -> Result<Vec<Value>> {
    ensure!(
        list.kind() == ValueKind::Seq,
        "{name:?} is {}, and not a list of turns",
        describe(list)
    );
    let count = list.len().unwrap_or(0);
    ensure!(count <= MAX_TURNS, "{name:?} has {count} turns, and the limit is {MAX_TURNS}");
    let read = |(turn, number): (Value, usize)| {
        message(&turn).map_err(|cause| error!(Invalid, "turn {number} of {name:?}: {cause}"))
    };
    items(list).zip(1..).map(read).collect()
}

fn message(turn: &Value) -> Result<Value> {
    ensure!(turn.kind() == ValueKind::Map, "it is {}, and not an object", describe(turn));
    let is_share_gpt = is_absent(&field(turn, "role")) && !is_absent(&field(turn, "from"));
    let [role_key, content_key] =
        if is_share_gpt { ["from", "value"] } else { ["role", "content"] };

    let name = text(role_key, &field(turn, role_key))?.trim().to_lowercase();
    let known = ROLES.iter().find(|(role, others)| *role == name || others.contains(&&*name));
    let (role, _) = known.ok_or_else(|| {
        error!(Invalid, "the role {name:?} is none of {:?}", ROLES.map(|(role, _)| role))
    })?;

    let content = field(turn, content_key);
    let content = match content.kind() {
        ValueKind::Seq => items(&content).map(|part| text_part(&part)).collect::<Result<_>>()?,
        _ if is_absent(&content) && !is_absent(&field(turn, "tool_calls")) => String::new(),
        _ => text(content_key, &content)?,
    };
    // A table has null for each key that only other turns have, and templates ask whether a key is there.
    let others = items(turn)
        .filter(|key| ![Some(role_key), Some(content_key)].contains(&key.as_str()))
        .filter_map(|key| turn.get_item(&key).ok().map(|value| (key, value)))
        .filter(|(_, value)| !is_absent(value));
    let own = [("role", Value::from(*role)), ("content", content.into())];
    Ok(Value::from_pairs(own.map(|(key, value)| (key.into(), value)).into_iter().chain(others)))
}

/// One part of a content that is a list.
fn text_part(part: &Value) -> Result<String> {
    let kind = field(part, "type");
    ensure!(
        kind.as_str() == Some("text"),
        "its content has a part of the type {kind:?}, which is not text"
    );
    text("text", &field(part, "text"))
}

fn field(map: &Value, key: &str) -> Value {
    map.get_attr(key).unwrap_or_default()
}

/// The elements of a list, or the keys of a map.
fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

fn is_absent(value: &Value) -> bool {
    value.is_undefined() || value.is_none()
}
