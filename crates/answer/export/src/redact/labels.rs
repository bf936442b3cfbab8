//! Names that a program chose while it ran: those of marks, fields, tasks, threads and processes.
//!
//! Any of them can hold data. One is kept only if each of its words is known to be harmless, and
//! any other gets a numbered stand-in, so that different names stay different.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::is_statement;

static COMMON_WORDS: LazyLock<FxHashSet<&str>> =
    LazyLock::new(|| include_str!("common_words.txt").split_whitespace().collect());

/// Names that tell nothing of a person or a machine.
const SHARED_NAMES: [&str; 5] = ["user", "root", "public", "default", "localhost"];
/// What a recorder calls a task whose name it could not read.
const UNKNOWN: &str = "[unknown]";
/// With more, a name could hold an IP address or a date.
const MAX_NUMBERS: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Named {
    Mark,
    Field,
    Task,
    /// Or a process, since a main thread often has its process's name.
    Thread,
    File,
    Route,
    Statement,
    Peer,
    /// What a wait is for.
    Target,
}

impl Named {
    fn noun(self) -> &'static str {
        match self {
            Self::Mark => "mark",
            Self::Field => "field",
            Self::Task => "task",
            Self::Thread => "name",
            Self::File => "file",
            Self::Route => "route",
            Self::Statement => "statement",
            Self::Peer => "peer",
            Self::Target => "file or peer",
        }
    }

    /// Threads and tasks are counted into the thousands. In a mark, such a number is an id.
    fn max_digits(self) -> usize {
        if matches!(self, Self::Task | Self::Thread) { 6 } else { 2 }
    }

    /// Only the kernel's threads, such as `kworker/0:1`, have a use for a slash.
    fn allows(self, punctuation: char) -> bool {
        " _-.:()".contains(punctuation) || self == Self::Thread && punctuation == '/'
    }
}

#[derive(Default)]
pub struct Labels {
    /// Those in the names of functions and modules, which the export shows anyway.
    words_of_code: FxHashSet<String>,
    /// Those in the names of the host and of users, which count as unknown wherever else they occur.
    private_words: FxHashSet<String>,
    /// A name keeps the text that it got first, whatever words are learnt later.
    decided: FxHashMap<Named, FxHashMap<String, String>>,
    stand_ins: FxHashMap<Named, usize>,
}

impl Labels {
    pub fn learn_code(&mut self, name: &str) {
        self.words_of_code.extend(words(name).map(str::to_lowercase));
    }

    pub fn learn_private(&mut self, name: &str) {
        // A container's name is a hexadecimal number, whose letters are no words.
        let is_word = |word: &&str| !is_number(word) && (word.len() > 2 || *word == name);
        let words = words(name).filter(is_word).map(str::to_lowercase);
        self.private_words.extend(words.filter(|word| !SHARED_NAMES.contains(&word.as_str())));
    }

    pub fn has_private_word(&self, text: &str) -> bool {
        words(text).any(|word| self.private_words.contains(&word.to_lowercase()))
    }

    pub fn label(&mut self, named: Named, text: &str) -> &str {
        if !self.decided.entry(named).or_default().contains_key(text) {
            let shown = match text == UNKNOWN || self.is_harmless(named, text) {
                true => text.into(),
                false => self.stand_in(named, text),
            };
            self.decided.entry(named).or_default().insert(text.into(), shown);
        }
        &self.decided[&named][text]
    }

    /// Of a request or a call, only the method or the handler is kept.
    pub fn request(&mut self, name: &str) -> String {
        const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
        if is_statement(name) {
            let stand_in = self.label(Named::Statement, name);
            return stand_in.trim_matches(['[', ']']).to_uppercase();
        }
        let Some((method, path)) = name.split_once(' ').filter(|(_, path)| path.starts_with('/'))
        else {
            return if name.starts_with("[unknown") { name } else { self.label(Named::Mark, name) }
                .into();
        };
        let method = METHODS.into_iter().find(|&known| known == method).unwrap_or("HTTP");
        format!("{method} {}", self.label(Named::Route, path))
    }

    fn is_harmless(&self, named: Named, text: &str) -> bool {
        let is_known = |word: &str| {
            let word = word.to_lowercase();
            COMMON_WORDS.contains(word.as_str()) || self.words_of_code.contains(&word)
        };
        let is_harmless = |word: &str| match is_number(word) {
            true => word.len() <= named.max_digits(),
            false => is_known(word),
        };
        matches!(named, Named::Mark | Named::Field | Named::Task | Named::Thread)
            && text.chars().all(|it| it.is_ascii_alphanumeric() || named.allows(it))
            && words(text).all(is_harmless)
            && words(text).filter(|word| is_number(word)).count() <= MAX_NUMBERS
            && !self.has_private_word(text)
    }

    /// It keeps a first word such as `GET` or `Greenlet`. No name that is kept has brackets.
    fn stand_in(&mut self, named: Named, text: &str) -> String {
        let first = text.split_inclusive([' ', '-']).next().filter(|first| {
            let word = first.strip_suffix([' ', '-']).unwrap_or_default();
            COMMON_WORDS.contains(word.to_lowercase().as_str())
                && !self.has_private_word(word)
                && !matches!(named, Named::Statement | Named::Target)
        });
        let count = self.stand_ins.entry(named).or_default();
        *count += 1;
        format!("{}[{} {count}]", first.unwrap_or_default(), named.noun())
    }
}

fn is_number(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// The runs of letters and of digits. `ThreadPool` is two words.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let goes_on = |&before: &u8, &after: &u8| match before.is_ascii_digit() {
        true => after.is_ascii_digit(),
        false if before.is_ascii_lowercase() && after.is_ascii_uppercase() => false,
        false => !after.is_ascii_digit(),
    };
    let runs = text.split(|character: char| !character.is_alphanumeric());
    runs.flat_map(move |run| run.as_bytes().chunk_by(goes_on))
        .filter_map(|word| str::from_utf8(word).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_words_are_kept() {
        let mut labels = Labels::default();
        labels.learn_code("Basket.reprice_ada");
        labels.learn_private("ada");
        for (named, text, expected) in [
            (Named::Mark, "request", "request"),
            (Named::Mark, "reprice basket 2", "reprice basket 2"),
            (Named::Mark, "acme", "[mark 1]"),
            (Named::Mark, "data/orders.csv", "[mark 2]"),
            (Named::Mark, "GET /orders?token=1", "GET [mark 3]"),
            (Named::Mark, "order 48213", "order [mark 4]"),
            (Named::Mark, "10.0.0.5", "[mark 5]"),
            (Named::Mark, "login ada", "login [mark 6]"),
            (Named::Mark, "Müller", "[mark 7]"),
            (Named::Mark, "acme", "[mark 1]"),
            (Named::Thread, "ThreadPoolExecutor-0_12", "ThreadPoolExecutor-0_12"),
            (Named::Thread, "kworker/0:1", "kworker/0:1"),
            (Named::Task, "Task-48213", "Task-48213"),
            (Named::Task, "", ""),
        ] {
            assert_eq!(labels.label(named, text), expected);
        }
    }
}
