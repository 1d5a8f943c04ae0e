//! A handler's text, with `{{placeholders}}`.

use std::str::FromStr;

use super::error::suggest;
use super::shapes::scalar;

const NAMES: [&str; 4] = ["retry_after", "limit", "service", "method"];

/// What a template can mention. None of it comes from the request.
pub(crate) struct Placeholders<'a> {
    pub retry_after: u64,
    pub limit: &'a str,
    pub service: &'a str,
    pub method: &'a str,
}

/// Text with placeholders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Template {
    /// Each piece of text, and the index in [`NAMES`] of the placeholder after it.
    pieces: Vec<(String, usize)>,
    end: String,
}
scalar!(Template, ["string", "integer", "boolean"], "text (put JSON in single quotes)");

impl Template {
    pub fn render(&self, values: &Placeholders<'_>) -> String {
        let mut digits = itoa::Buffer::new();
        let values =
            [digits.format(values.retry_after), values.limit, values.service, values.method];
        let pieces = self.pieces.iter().flat_map(|(text, name)| [text.as_str(), values[*name]]);
        pieces.chain([self.end.as_str()]).collect()
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        let (mut pieces, mut literal) = (Vec::new(), String::new());
        while let Some(close) = text.find("}}") {
            let (through, after) = text.split_at(close + 2);
            let is_word =
                |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_.- ".contains(c));
            match text[..close].rsplit_once("{{").filter(|(_, name)| is_word(name)) {
                Some((before, name)) => {
                    let name = name.trim();
                    let unknown =
                        || format!("unknown placeholder `{name}`; {}", suggest(name, NAMES));
                    let index =
                        NAMES.iter().position(|known| *known == name).ok_or_else(unknown)?;
                    pieces.push((std::mem::take(&mut literal) + before, index));
                }
                None => literal.push_str(through),
            }
            text = after;
        }
        Ok(Self { pieces, end: literal + text })
    }
}
