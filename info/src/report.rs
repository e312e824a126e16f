//! The output, gathered both as text and as JSON. Text that is not a setting is a `#` comment, as in
//! UCX, so that any output can serve as a `ucx.conf`.

use std::fmt::Display;

use serde_json::{Map, Value};

/// The column at which the labels of facts end.
const LABEL_WIDTH: usize = 16;

#[derive(Default)]
pub struct Report {
    text: String,
    json: Map<String, Value>,
}

impl Report {
    /// Adds a line of text as it is.
    pub fn line(&mut self, line: impl Display) {
        self.text += format!("{line}").trim_end();
        self.text.push('\n');
    }

    /// Adds text, each line as a comment.
    pub fn comment(&mut self, text: impl Display) {
        text.to_string().split('\n').for_each(|line| self.line(format_args!("# {line}")));
    }

    pub fn heading(&mut self, title: &str) {
        self.comment(format_args!("\n{title}\n"));
    }

    /// Adds a comment that is aligned with others of its kind.
    pub fn fact(&mut self, label: &str, value: impl Display) {
        self.comment(format_args!("{label:>LABEL_WIDTH$}: {value}"));
    }

    /// Adds a member to the JSON object.
    pub fn member(&mut self, name: &str, value: Value) {
        self.json.insert(name.into(), value);
    }

    pub fn into_text(self) -> String {
        self.text
    }

    pub fn into_json(self) -> String {
        format!("{:#}\n", Value::Object(self.json))
    }
}
