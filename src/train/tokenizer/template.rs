//! A model's chat template, in the Jinja environment that `transformers` gives it.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};

use super::python_json;
use super::settings::Settings;
use crate::error::{Result, error};

/// The name has no extension, so nothing is escaped.
const NAME: &str = "chat_template";
/// The instructions after which a template counts as endless. Real ones take about a hundred for each turn.
const FUEL: u64 = 50_000_000;
const NOW: &str = "strftime_now";

pub(super) struct Template(Environment<'static>);

impl Template {
    pub fn new(settings: &Settings) -> Result<Self> {
        let source = settings.template.as_deref().ok_or_else(|| {
            error!(
                BadFile,
                "it is a chat, and the model has no chat template; take its instruct model, or add a chat_template.jinja to its folder"
            )
        })?;
        let unusable = |cause| error!(BadFile, "the model's chat template is unusable: {cause}");
        let mut jinja = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        jinja.set_syntax(syntax.map_err(unusable)?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", python_json::tojson);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function(NOW, |format: &str| now(format).map_err(invalid));
        for (name, token) in &settings.named {
            jinja.add_global(name.clone(), token.content.clone());
        }
        // Jinja reads any line ending in a template as a line feed.
        let source = without_generation_tags(source).replace("\r\n", "\n");
        jinja.add_template_owned(NAME, source).map_err(unusable)?;
        Ok(Self(jinja))
    }

    /// Whether it looks at this key of a message.
    pub fn mentions(&self, key: &str) -> bool {
        self.0.get_template(NAME).is_ok_and(|template| template.source().contains(key))
    }

    /// As `apply_chat_template`.
    pub fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let variables = context! { messages, tools, documents => (), add_generation_prompt };
        let text = self.0.get_template(NAME).and_then(|template| template.render(variables));
        text.map_err(|cause| error!(Invalid, "the model's chat template refuses it: {cause}"))
    }
}

/// Today's date, if the template can ask for it.
pub(super) fn date_in_use(source: &str) -> Option<String> {
    source.contains(NOW).then(|| now("%F").unwrap_or_default())
}

fn now(format: &str) -> Result<String, String> {
    // One time for the whole process, or at midnight an answer would not continue its prompt.
    static START: LazyLock<jiff::Zoned> = LazyLock::new(jiff::Zoned::now);
    jiff::fmt::strtime::format(format, &*START).map_err(|cause| cause.to_string())
}

fn invalid(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

/// `transformers` has a block `{% generation %}`, which only marks its contents. An `if` has the same effect on the text.
fn without_generation_tags(source: &str) -> String {
    let replace = |after_brace: &str| {
        let tag = after_brace.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => after_brace.replacen("generation", "if true", 1),
            "endgeneration" => after_brace.replacen("endgeneration", "endif", 1),
            _ => after_brace.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(replace)).join("{%")
}
