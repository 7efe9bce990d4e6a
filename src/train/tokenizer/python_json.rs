//! The filter `tojson` of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

struct Style {
    ensure_ascii: bool,
    indent: Option<usize>,
    /// Between two items, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators = match options.get::<Option<Vec<String>>>("separators")?.map(TryInto::try_into)
    {
        Some(Ok(given)) => given,
        Some(Err(_)) => {
            return Err(Error::new(ErrorKind::InvalidOperation, "separators is no pair"));
        }
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style {
        ensure_ascii: flag("ensure_ascii")?,
        indent,
        separators,
        sort_keys: flag("sort_keys")?,
    };
    options.assert_all_used()?;
    style.dump(value, 0)
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let ([open, close], items) = match value.kind() {
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let dumped = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok([self.quote(&key.to_string()), dumped].join(&self.separators[1]))
                };
                (['{', '}'], keys.iter().map(entry).collect::<Result<Vec<_>, Error>>()?)
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                (['[', ']'], items.collect::<Result<_, _>>()?)
            }
            ValueKind::String => return Ok(self.quote(&value.to_string())),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => return Ok(value.to_string()),
            ValueKind::Number => return f64::try_from(value.clone()).map(python_float),
            ValueKind::None => return Ok("null".into()),
            kind => {
                return Err(Error::new(ErrorKind::InvalidOperation, format!("{kind} is not JSON")));
            }
        };
        let line = |depth| match self.indent {
            Some(indent) if !items.is_empty() => {
                format!("\n{}", " ".repeat(indent.min(64) * depth))
            }
            _ => String::new(),
        };
        let body = items.join(&format!("{}{}", self.separators[0], line(depth + 1)));
        Ok(format!("{open}{}{body}{}{close}", line(depth + 1), line(depth)))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(ascii @ ..0x7f) => char::from(ascii).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust's `Debug` takes an exponent for the same numbers as Python, but Python's has a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts =
        text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    parts.map_or_else(|| text.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}
