//! Parses untrusted XML: profiles, stack tags and the manifests in `.etl` files.
//!
//! roxmltree recurses into elements, and its work is quadratic in an element's attributes and in
//! the namespaces. So those are counted first.

use anyhow::{Result, anyhow, bail};
use roxmltree::Error;
pub use roxmltree::Node;

const MAX_NESTING: usize = 32;
const MAX_ATTRIBUTES: usize = 64;
const MAX_NAMESPACES: usize = 256;

pub struct Document<'a> {
    tree: roxmltree::Document<'a>,
    lines: Lines,
}

/// Of a text whose leading space has been skipped.
struct Lines {
    skipped: usize,
    ends: Vec<usize>,
}

impl Lines {
    fn at(&self, offset: usize) -> usize {
        self.skipped + self.ends.partition_point(|&end| end < offset) + 1
    }
}

impl<'a> Document<'a> {
    /// An error starts with `file` and a line.
    pub fn parse(file: &str, whole: &'a str) -> Result<Self> {
        let text = whole.trim_start();
        let lines = Lines {
            skipped: whole[..whole.len() - text.len()].matches('\n').count(),
            ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
        };
        if let Some((offset, cause)) = excess(text) {
            bail!("{file}:{}: {cause}", lines.at(offset));
        }
        let tree = roxmltree::Document::parse(text).map_err(|error| {
            let line = match error {
                Error::UnclosedRootNode | Error::UnexpectedEndOfStream => {
                    lines.at(text.trim_end().len())
                }
                _ => error.pos().row as usize + lines.skipped,
            };
            anyhow!("{file}:{line}: this is not well-formed XML: {error}")
        })?;
        Ok(Self { tree, lines })
    }

    pub fn root(&self) -> Node<'_, 'a> {
        self.tree.root_element()
    }

    pub fn line_of(&self, node: Node) -> usize {
        self.lines.at(node.range().start)
    }
}

/// Where the text passes a limit, and which.
fn excess(text: &str) -> Option<(usize, String)> {
    let (mut depth, mut namespaces, mut rest) = (0_usize, 0, text);
    let cause = loop {
        rest = rest.split_once('<')?.1;
        let unnested = [("!--", "-->"), ("![CDATA[", "]]>"), ("?", "?>")];
        if let Some((start, end)) = unnested.iter().find(|(start, _)| rest.starts_with(start)) {
            rest = rest[start.len()..].split_once(end)?.1;
            continue;
        }
        let (mut quote, mut attributes) = (None, 0);
        let end = rest.find(|character| {
            match quote {
                None if matches!(character, '"' | '\'') => {
                    (quote, attributes) = (Some(character), attributes + 1);
                }
                Some(open) if open == character => quote = None,
                _ => {}
            }
            quote.is_none() && character == '>'
        });
        let tag = &rest[..end.unwrap_or(rest.len())];
        namespaces += tag.matches("xmlns").count();
        if tag.starts_with('/') {
            depth = depth.saturating_sub(1);
        } else if !tag.ends_with('/') {
            depth += 1;
        }
        if depth > MAX_NESTING {
            break format!("elements nest more than {MAX_NESTING} deep");
        } else if attributes > MAX_ATTRIBUTES {
            break format!("an element has more than {MAX_ATTRIBUTES} attributes");
        } else if namespaces > MAX_NAMESPACES {
            break format!("more than {MAX_NAMESPACES} namespaces are declared");
        }
        rest = &rest[tag.len()..];
    };
    Some((text.len() - rest.len(), cause))
}
