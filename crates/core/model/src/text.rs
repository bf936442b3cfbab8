//! How frames and other text from a trace are written for people.

use std::borrow::Cow;

use crate::{FrameId, FunctionKind, Tables};

impl Tables {
    /// `name (file.py:LINE)` for Python, `symbol_[k]` for the kernel, else the bare name.
    pub fn frame_text(&self, frame: FrameId) -> String {
        let function = self.function_of(frame);
        let name = &self[function.name];
        match function.kind {
            FunctionKind::Python if !function.file.is_none() => {
                format!("{name} ({}:{})", base_name(&self[function.file]), self[frame].line)
            }
            FunctionKind::Kernel => format!("{name}_[k]"),
            _ => name.to_string(),
        }
    }
}

/// The last part of a path, in either system's spelling.
pub fn base_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// Escapes control characters, so that text from a trace cannot command a terminal or start a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}
