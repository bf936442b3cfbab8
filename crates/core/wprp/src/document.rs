//! A profile's XML as a tree of known elements, each with its file and line.

use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use stackloom_xml::{Document, Node};

use crate::vocabulary::{SYSTEM_KEYWORDS, SYSTEM_STACKS, grammar, spelling, suggestion};

const ROOT: &str = "WindowsPerformanceRecorder";
const MAX_WARNINGS: usize = 100;

pub struct Element {
    pub tag: &'static str,
    pub children: Vec<Element>,
    pub line: usize,
    /// Its size in the file, children included.
    pub weight: usize,
    attributes: Vec<(&'static str, String)>,
    file: Arc<str>,
}

impl Element {
    pub fn error(&self, cause: impl Display) -> Error {
        anyhow!("{}:{}: {cause}", self.file, self.line)
    }

    /// An empty attribute counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        let found = self.attributes.iter().find(|(key, value)| *key == name && !value.is_empty());
        found.map(|(_, value)| value.as_str())
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        self.text(name).ok_or_else(|| self.error(format!("<{}> lacks its {name}", self.tag)))
    }

    /// Decimal, or hex after `0x`.
    pub fn number<T: TryFrom<u64>>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.parse(),
        };
        number.ok().and_then(|number| T::try_from(number).ok()).map(Some).ok_or_else(|| {
            let most = u64::MAX >> (64 - 8 * size_of::<T>());
            self.invalid(name, format!("a whole number up to {most}, or one in hex after 0x"))
        })
    }

    pub fn value<T: TryFrom<u64> + Default>(&self) -> Result<T> {
        self.required("Value")?;
        Ok(self.number("Value")?.unwrap_or_default())
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        match choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)) {
            Some(&(_, choice)) => Ok(Some(choice)),
            None => {
                let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
                let hint = suggestion(text, words.iter().copied());
                Err(self.invalid(name, format!("one of {}{hint}", words.join(", "))))
            }
        }
    }

    /// Leaves `flag` as it is if the attribute is absent.
    pub fn flag(&self, name: &str, flag: &mut bool) -> Result<()> {
        let choices = [("true", true), ("false", false), ("1", true), ("0", false)];
        *flag = self.choice(name, &choices)?.unwrap_or(*flag);
        Ok(())
    }

    pub fn invalid(&self, name: &str, expected: impl Display) -> Error {
        let text = self.text(name).unwrap_or_default();
        self.error(format!("the {name} of <{}> is \"{text}\", but must be {expected}", self.tag))
    }
}

/// Unknown names are warnings, since WPR keeps gaining them.
pub fn parse(file: &str, bytes: &[u8], warnings: &mut Vec<String>) -> Result<Element> {
    let (whole, ..) = encoding_rs::UTF_8.decode(bytes);
    // Profiles are often pasted from web pages, which indent with no-break spaces.
    let whole = whole.replace('\u{a0}', " ");
    let document = Document::parse(file, &whole)?;
    let root = document.root();
    if spelling(root.tag_name().name(), ROOT).is_none() {
        let (line, tag) = (document.line_of(root), root.tag_name().name());
        bail!("{file}:{line}: the root element is <{tag}>, but a profile's is <{ROOT}>");
    }
    Ok(TreeReader { file: file.into(), document: &document, warnings }.element(
        root,
        ROOT,
        ["", ""],
    ))
}

struct TreeReader<'a> {
    file: Arc<str>,
    document: &'a Document<'a>,
    warnings: &'a mut Vec<String>,
}

impl TreeReader<'_> {
    fn element(
        &mut self,
        node: Node,
        tag: &'static str,
        [grandparent, parent]: [&str; 2],
    ) -> Element {
        let (line, file) = (self.document.line_of(node), self.file.clone());
        let (children, attributes, weight) = (Vec::new(), Vec::new(), node.range().len());
        let mut element = Element { tag, children, line, weight, attributes, file };
        let Some((attributes, children)) = grammar(tag, parent) else { return element };

        for attribute in node.attributes().filter(|attribute| attribute.namespace().is_none()) {
            let Some(name) = self.known(node, "attribute", attribute.name(), attributes) else {
                continue;
            };
            let mut value = attribute.value().trim();
            let names = match (grandparent, tag, name) {
                ("SystemProvider" | "SystemProviderId", "Keyword", "Value") => {
                    Some(("system keyword", SYSTEM_KEYWORDS))
                }
                (_, "Stack", "Value") => Some(("stack", SYSTEM_STACKS)),
                _ => None,
            };
            if let Some((what, names)) = names {
                value = self.known(node, what, value, names).unwrap_or(value);
            }
            element.attributes.push((name, value.into()));
        }
        for child in node.children().filter(Node::is_element) {
            if let Some(name) = self.known(child, "element", child.tag_name().name(), children) {
                element.children.push(self.element(child, name, [parent, tag]));
            }
        }
        element
    }

    fn known(
        &mut self,
        node: Node,
        what: &str,
        word: &str,
        words: &'static str,
    ) -> Option<&'static str> {
        let known = spelling(word, words);
        if known.is_none() && self.warnings.len() < MAX_WARNINGS {
            let (line, hint) = (self.document.line_of(node), suggestion(word, words.split(' ')));
            self.warnings.push(format!("{}:{line}: unknown {what} \"{word}\"{hint}", self.file));
        }
        known
    }
}
