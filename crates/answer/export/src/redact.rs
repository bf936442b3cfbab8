//! Takes command lines, host and user names and directories out of a source.
//!
//! It sits between the source and the export, so no format can leak what it removes. The text and
//! bytes in payloads can hold anything, so only their numbers are kept.

use std::sync::Arc;

use anyhow::Result;
use stackloom_model::*;

const SEPARATORS: [char; 2] = ['/', '\\'];
const HOME_FOLDERS: [&str; 3] = ["home", "users", "documents and settings"];
/// Names that tell nothing of a person, and are common words in other places.
const SHARED_NAMES: [&str; 5] = ["user", "root", "public", "default", "localhost"];
/// Bounds the work for each name. A trace with more users than this loses its labels whole.
const MAX_SECRETS: usize = 256;

pub struct Redacted {
    source: Box<dyn Source>,
    header: Header,
    original: Tables,
    /// Only strings get new ids, since one string can be both a path and a name.
    strings: Interner,
    /// Host and user names in lower case, each with what stands for it.
    secrets: Vec<(String, &'static str)>,
    spare_bytes: Vec<u8>,
}

impl Redacted {
    /// `user` is one name to remove besides those that the trace shows.
    pub fn new(source: Box<dyn Source>, user: &str) -> Self {
        let old = source.header().clone();
        let mut redacted = Self {
            source,
            header: Header {
                host: String::new(),
                command: String::new(),
                facts: Vec::new(),
                ..old
            },
            original: Tables::initial(),
            strings: Interner::default(),
            secrets: Vec::new(),
            spare_bytes: Vec::new(),
        };
        redacted.add_secret(&old.host, "HOST");
        redacted.add_secret(old.host.split('.').next().unwrap_or_default(), "HOST");
        redacted.add_secret(user, "USER");
        redacted.learn_users(&old.command);
        old.facts.iter().for_each(|fact| redacted.learn_users(&fact.1));
        redacted
    }

    fn add_secret(&mut self, name: &str, stand_in: &'static str) {
        let name = name.to_ascii_lowercase();
        let is_known = self.secrets.iter().any(|secret| secret.0 == name);
        let is_shared = name.is_empty() || SHARED_NAMES.contains(&name.as_str());
        if !is_known && !is_shared && self.secrets.len() <= MAX_SECRETS {
            self.secrets.push((name, stand_in));
        }
    }

    /// A user's name is what follows `/home/` or `\Users\` at the start of a path.
    fn learn_users(&mut self, text: &str) {
        let mut parts = text.split(SEPARATORS);
        let mut before = parts.next().unwrap_or_default();
        while let Some(part) = parts.next() {
            let is_top = before.is_empty()
                || before.ends_with([':', ' ', '"', '='])
                || before.starts_with("HarddiskVolume");
            if is_top && HOME_FOLDERS.iter().any(|home| part.eq_ignore_ascii_case(home)) {
                self.add_secret(parts.clone().next().unwrap_or_default(), "USER");
            }
            before = part;
        }
    }

    /// Replaces each host or user name that is a whole word.
    fn without_secrets(&self, text: &str) -> String {
        if self.secrets.len() > MAX_SECRETS {
            return "REDACTED".into();
        }
        let mut text = text.to_string();
        for (secret, stand_in) in &self.secrets {
            let (lower, mut kept, mut done) = (text.to_ascii_lowercase(), String::new(), 0);
            for (start, _) in lower.match_indices(secret) {
                let end = start + secret.len();
                let neighbours = [text[..start].chars().next_back(), text[end..].chars().next()];
                if !neighbours.into_iter().flatten().any(char::is_alphanumeric) {
                    kept.extend([&text[done..start], stand_in]);
                    done = end;
                }
            }
            text = kept + &text[done..];
        }
        text
    }

    fn clean(&self, text: &str) -> String {
        self.without_secrets(&without_directories(text))
    }

    /// Text that the program chose while it ran.
    fn label(&mut self, id: &mut StringId) {
        *id = self.strings.string(&self.clean(&self.original[*id]));
    }

    fn file(&mut self, id: &mut StringId) {
        let name = self.original[*id].rsplit(SEPARATORS).next().unwrap_or_default();
        *id = self.strings.string(&self.without_secrets(name));
    }

    /// A function keeps its name even on a host called `build`.
    fn symbol(&mut self, id: &mut StringId) {
        *id = self.strings.string(&without_directories(&self.original[*id]));
    }

    fn definitions(&mut self, rows: &mut Tables) {
        self.original.extend(rows);
        for text in rows.strings.drain(..) {
            self.learn_users(&text);
        }
        for module in &mut rows.modules {
            self.file(&mut module.name);
            self.file(&mut module.path);
            self.symbol(&mut module.build_id);
        }
        for function in &mut rows.functions {
            match function.unnamed {
                true => self.file(&mut function.name),
                false => self.symbol(&mut function.name),
            }
            self.file(&mut function.file);
        }
        for thread in &mut rows.threads {
            self.label(&mut thread.process);
            self.label(&mut thread.name);
        }
        for task in &mut rows.tasks {
            self.label(&mut task.name);
            self.symbol(&mut task.coroutine);
        }
        for event_type in &mut rows.types {
            let layout = match event_type.layout {
                Layout::Present => Layout::Present,
                _ => Layout::Tagged,
            };
            *event_type = Arc::new(EventType {
                // A uprobe's name can hold its file's path.
                name: without_directories(&event_type.name),
                layout,
                attributes: Vec::new(),
                ..EventType::clone(event_type)
            });
        }
    }

    fn event(&mut self, event: &mut Event, bytes: &[u8]) {
        match &mut event.kind {
            Kind::ProcessStart { command, .. } => *command = StringId::NONE,
            Kind::Mark { name, .. } => self.label(name),
            _ => {}
        }
        let (layout, payload) = (&self.original[event.event_type].layout, event.payload.of(bytes));
        let start = self.spare_bytes.len();
        if *layout == Layout::Present {
            self.spare_bytes.extend_from_slice(payload);
        } else {
            for (name, value) in Fields::new(layout, payload) {
                if value.as_u64().is_some() || matches!(value, Value::Float(_)) {
                    Tagged(&mut self.spare_bytes).put(name, &value);
                }
            }
        }
        event.payload =
            ByteRange { start: start as u32, len: (self.spare_bytes.len() - start) as u32 };
        event.attributes = ByteRange::default();
    }
}

/// Cuts from the start of the first path to the last separator, since a folder's name may hold
/// spaces. `operator/` and `net/http.Serve` are no paths.
fn without_directories(text: &str) -> String {
    let starts_path = |&(at, _): &(usize, char)| {
        let rest = &text[at..];
        let after_letter = rest.strip_prefix(|first: char| first.is_ascii_alphabetic());
        let starts_word = text[..at].chars().next_back().is_none_or(|last| {
            last.is_whitespace()
                || matches!(last, '"' | '\'' | '=' | ':' | '(' | '<' | '[' | ',' | '@')
        });
        starts_word
            && (["/", "\\", "~/", "./", "../"].iter().any(|start| rest.starts_with(start))
                || after_letter
                    .is_some_and(|rest| rest.starts_with(":\\") || rest.starts_with(":/")))
    };
    match (text.char_indices().find(starts_path), text.rfind(SEPARATORS)) {
        (Some((start, _)), Some(last)) if start < last => {
            [&text[..start], &text[last + 1..]].concat()
        }
        _ => text.into(),
    }
}

impl Source for Redacted {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        let progress = self.source.read(batch)?;
        self.definitions(&mut batch.definitions);
        self.spare_bytes.clear();
        for event in &mut batch.events {
            self.event(event, &batch.bytes);
        }
        std::mem::swap(&mut batch.bytes, &mut self.spare_bytes);
        for note in &mut batch.notes {
            *note = self.clean(note);
        }
        self.strings.flush(&mut batch.definitions);
        Ok(progress)
    }

    fn narrow(&mut self, from: Nanos, to: Nanos) {
        self.source.narrow(from, to);
    }
}

#[cfg(test)]
mod tests {
    use super::without_directories;

    #[test]
    fn paths_lose_their_folders_and_other_slashes_stay() {
        for (text, expected) in [
            ("py::load:/home/ada/app.py", "py::load:app.py"),
            (r"open C:\Users\Ada Byron\My Files\a.txt", "open a.txt"),
            ("GET https://intranet.example/a/b", "GET https:b"),
            ("operator/", "operator/"),
            ("net/http.(*conn).serve", "net/http.(*conn).serve"),
            ("kworker/0:1", "kworker/0:1"),
            ("a / b", "a / b"),
        ] {
            assert_eq!(without_directories(text), expected);
        }
    }
}
