//! The protocol in which nginx hands a request to uWSGI. The reply is one of HTTP/1.

use crate::http::{METHODS, with_body};
use crate::message::{Ending, HttpMethod, Request, TraceParent};
use crate::shapes::Shapes;
use crate::stream::{Framing, Unread};

const HEADER_SIZE: usize = 4;

/// The size of a WSGI request's header and variables.
fn head_size(bytes: &[u8]) -> Option<usize> {
    let &[0, low, high, 0] = bytes.first_chunk()? else { return None };
    Some(HEADER_SIZE + usize::from(u16::from_le_bytes([low, high])))
}

/// The names and values that were seen whole.
fn variables(head: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = head.get(HEADER_SIZE..).unwrap_or_default();
    let mut string = move || {
        let (length, after) = rest.split_first_chunk()?;
        let (text, after) = after.split_at_checked(u16::from_le_bytes(*length).into())?;
        rest = after;
        Some(text)
    };
    std::iter::from_fn(move || Some((string()?, string()?)))
}

fn variable<'a>(head: &'a [u8], wanted: &str) -> Option<&'a str> {
    str::from_utf8(variables(head).find(|(name, _)| *name == wanted.as_bytes())?.1).ok()
}

pub fn is_request(unread: Unread) -> bool {
    head_size(unread.bytes).is_some() && variable(unread.bytes, "REQUEST_METHOD").is_some()
}

pub fn read_request(unread: Unread, shapes: &mut Shapes, found: &mut Vec<Request>) -> Framing {
    if unread.bytes.len() < HEADER_SIZE {
        return Framing::Incomplete;
    }
    let Some(size) = head_size(unread.bytes) else { return Framing::Lost };
    let Some(head) = unread.message(size as u64) else { return Framing::Incomplete };
    let given = variable(head, "REQUEST_METHOD");
    let Some(method) = METHODS.into_iter().find(|&method| given == Some(method)) else {
        return Framing::Lost;
    };
    // `PATH_INFO` is decoded, so that a slash in a value would make it several plain words.
    let route = shapes.route(method, variable(head, "REQUEST_URI").unwrap_or_default());
    found.push(Request {
        traceparent: variable(head, "HTTP_TRACEPARENT").and_then(TraceParent::parse),
        ..Request::new(route, Ending::Http(HttpMethod::of(method)))
    });
    let length = variable(head, "CONTENT_LENGTH").and_then(|length| length.parse().ok());
    with_body(size, length.unwrap_or(0))
}
