//! Reads `.stacktags` files.

use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use stackloom_xml::{Document, Node};
use wildmatch::WildMatch;

use super::{Hint, StackTags, Tag};

const CPYTHON: &str = include_str!("../../python.stacktags");
const MAX_BYTES: u64 = 4 << 20;
/// A tag's name is repeated in each of the tags within it.
const MAX_NAME_BYTES: usize = 1024;

impl StackTags {
    /// Merges `files`. With none, these are stackloom's own tags for CPython.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let mut tags = Self::default();
        if files.is_empty() {
            tags.add("python.stacktags", CPYTHON.as_bytes())?;
        }
        for file in files {
            let (name, mut bytes) = (file.display().to_string(), Vec::new());
            std::fs::File::open(file)
                .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
                .with_context(|| format!("cannot read the stack tags {name}"))?;
            ensure!(
                bytes.len() as u64 <= MAX_BYTES,
                "{name} is over 4 MB, too large for stack tags"
            );
            tags.add(&name, &bytes)?;
        }
        Ok(tags)
    }

    pub(super) fn add(&mut self, file: &str, bytes: &[u8]) -> Result<()> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let document = Document::parse(file, &text)?;
        self.read_tag(document.root(), "", 0)
            .map_err(|(node, cause)| anyhow!("{file}:{}: {cause}", document.line_of(node)))
    }

    fn read_tag<'a>(
        &mut self,
        node: Node<'a, 'a>,
        outer: &str,
        outer_priority: i64,
    ) -> Result<(), (Node<'a, 'a>, String)> {
        let fail = |cause: &str| (node, cause.to_string());
        let hint = if is(node, "HintTag") {
            let names_callee =
                match attribute(node, "HintOperator").map(str::to_lowercase).as_deref() {
                    Some("callee") => true,
                    Some("caller") => false,
                    _ => return Err(fail("a <HintTag> needs a HintOperator of Callee or Caller")),
                };
            let shows_method = attribute(node, "OnlyShowModule")
                .is_some_and(|flag| flag.eq_ignore_ascii_case("false") || flag == "0");
            Some(Hint { names_callee, only_module: !shows_method })
        } else if is(node, "Tag") {
            None
        } else {
            let name = node.tag_name().name();
            return Err(fail(&format!("<{name}> stands where a <Tag> or <HintTag> should")));
        };
        let priority = attribute(node, "Priority").map_or(Ok(outer_priority), str::parse);
        let priority = priority.map_err(|_| fail("Priority must be a whole number"))?;
        let names = [outer, attribute(node, "Name").unwrap_or_default()];
        let path = names.into_iter().filter(|name| !name.is_empty()).collect::<Vec<_>>().join("\\");
        if path.len() > MAX_NAME_BYTES {
            return Err(fail(&format!("this tag's full name is over {MAX_NAME_BYTES} bytes")));
        }

        let mut entrypoints = Vec::new();
        for child in node.children().filter(Node::is_element) {
            if !is(child, "Entrypoint") {
                self.read_tag(child, &path, priority)?;
                continue;
            }
            let (module, method) = (attribute(child, "Module"), attribute(child, "Method"));
            if path.is_empty() || module.or(method).is_none() {
                let cause = "an <Entrypoint> needs a Module or a Method, and a tag with a Name";
                return Err((child, cause.into()));
            }
            let pattern = |text: Option<&str>| WildMatch::new(&text.unwrap_or("*").to_lowercase());
            entrypoints.push((pattern(module), pattern(method)));
        }
        if !entrypoints.is_empty() {
            self.tags.push(Tag { path, priority, hint, entrypoints });
        }
        Ok(())
    }
}

fn is(node: Node, name: &str) -> bool {
    node.tag_name().name().eq_ignore_ascii_case(name)
}

fn attribute<'a>(node: Node<'a, 'a>, name: &str) -> Option<&'a str> {
    let found = node.attributes().find(|attribute| attribute.name().eq_ignore_ascii_case(name));
    found.map(|attribute| attribute.value().trim()).filter(|value| !value.is_empty())
}
