//! What a stack shows of the request that it serves, and what a request's name shows of its kind.

use crate::origin::looks_own;
use crate::{Function, FunctionKind, LibraryFile, Origin, StringId};

/// A function in which a server spends each whole request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestEntry {
    /// It also sends the reply.
    Replying,
    Other,
}

/// By package and by name.
const ENTRIES: [(&str, &str, RequestEntry); 8] = [
    ("gunicorn", "handle_request", RequestEntry::Replying),
    ("uvicorn", "run_asgi", RequestEntry::Replying),
    ("werkzeug", "run_wsgi", RequestEntry::Replying),
    ("aiohttp", "_handle_request", RequestEntry::Replying),
    ("gevent", "handle_one_response", RequestEntry::Replying),
    ("celery", "trace_task", RequestEntry::Other),
    ("hypercorn", "_handle", RequestEntry::Other),
    ("waitress", "service", RequestEntry::Other),
];

/// The ends of the names of the functions that run a server until it stops.
const LOOPS: [&str; 4] = ["run_forever", "serve_forever", "run_until_complete", "Runner.run"];

impl RequestEntry {
    /// `function` is a qualified name.
    pub fn of(file: &str, function: &str) -> Option<Self> {
        let name = function.rsplit('.').next()?;
        let &(package, _, entry) = ENTRIES.iter().find(|entry| entry.1 == name)?;
        (LibraryFile::of(file)?.package() == package).then_some(entry)
    }
}

/// The name of the innermost own function that a library called.
pub fn handler_among<'a>(
    leaf_first: impl Iterator<Item = &'a Function>,
    text: impl Fn(StringId) -> &'a str,
) -> Option<StringId> {
    // A recorder asks before the origins are settled.
    let is_own = |function: &&Function| match function.origin {
        Origin::Unknown => looks_own(text(function.file), text(function.name)),
        origin => origin == Origin::Own,
    };
    let python = leaf_first.filter(|function| function.kind == FunctionKind::Python);
    // What started the server is no handler.
    let python = python.take_while(|function| {
        let name = text(function.name);
        !LOOPS.iter().any(|&known| name.ends_with(known))
            && RequestEntry::of(text(function.file), name).is_none()
    });
    let outermost = python.skip_while(|function| !is_own(function)).take_while(is_own).last()?;
    Some(outermost.name).filter(|&name| text(name) != "<module>")
}

/// Whether a request or a call is a database's statement or command, and so a part of its client's
/// work. Others are named like `GET /orders/{id}`, or for a task or a handler.
pub fn is_statement(name: &str) -> bool {
    let (verb, rest) = name.split_once(' ').unwrap_or((name, ""));
    // A statement keeps the case that it was written in.
    let is_sql = name.contains([' ', '(']) && !name.starts_with('[');
    let is_command = !verb.is_empty() && !verb.contains(char::is_lowercase);
    (is_sql || is_command) && !rest.starts_with(['/', '['])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_a_statement_from_a_whole_request() {
        for name in ["SELECT ?", "select a from b", "(SELECT ?)", "GET", "JSON.SET", "STATEMENT 3"]
        {
            assert!(is_statement(name), "{name}");
        }
        for name in ["GET /a", "GET [route 1]", "store.reserve", "Cart.get", "[unknown handler]"] {
            assert!(!is_statement(name), "{name}");
        }
    }
}
