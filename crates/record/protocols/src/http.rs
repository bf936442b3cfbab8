//! HTTP/1 (RFC 9112).

use httparse::{EMPTY_HEADER, Header, Status};

use crate::message::{Ending, HttpMethod, Request, TraceParent};
use crate::shapes::Shapes;
use crate::stream::{Framing, Transfer, Unread};

pub const METHODS: [&str; 9] =
    ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "TRACE", "CONNECT"];
const MAX_HEADERS: usize = 100;

fn method_of(bytes: &[u8]) -> Option<&'static str> {
    let begins = |method: &&str| {
        bytes.strip_prefix(method.as_bytes()).is_some_and(|rest| rest.starts_with(b" "))
    };
    METHODS.into_iter().find(begins)
}

/// Other text protocols have a `GET` too.
pub fn is_request(unread: Unread) -> bool {
    let Some(method) = method_of(unread.bytes) else { return false };
    match memchr::memchr(b'\n', unread.bytes) {
        Some(end) => memchr::memmem::find(&unread.bytes[..end], b" HTTP/1.").is_some(),
        None => unread.bytes[method.len()..].starts_with(b" /"),
    }
}

pub fn read_request(unread: Unread, shapes: &mut Shapes, found: &mut Vec<Request>) -> Framing {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let head_size = match request.parse(unread.bytes) {
        Ok(Status::Complete(size)) => Some(size),
        Ok(Status::Partial) if unread.can_wait => return Framing::Incomplete,
        Ok(Status::Partial) => None,
        Err(_) if request.version.is_some() => None,
        Err(_) => return Framing::Lost,
    };
    let Some(method) = method_of(unread.bytes) else { return Framing::Lost };
    // A target that is longer than what was seen is mostly its query.
    let cut_target = || str::from_utf8(&unread.bytes[method.len() + 1..]).ok()?.split_once('?');
    let target = request.path.or_else(|| Some(cut_target()?.0)).unwrap_or_default();
    found.push(Request {
        traceparent: header(&headers, "traceparent").and_then(TraceParent::parse),
        ..Request::new(shapes.route(method, target), Ending::Http(HttpMethod::of(method)))
    });
    match (head_size, header(&headers, "transfer-encoding")) {
        (Some(head), None) => with_body(head, content_length(&headers).unwrap_or(0)),
        _ => Framing::Lost,
    }
}

/// What the head of a response says.
#[derive(Clone, Copy)]
pub struct Response {
    pub status: u16,
    /// The connection goes on in another protocol.
    pub is_upgrade: bool,
}

/// Gives no response for an interim one. The framing is lost if the body has no stated length.
pub fn read_response(unread: Unread, method: HttpMethod) -> (Framing, Option<Response>) {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let head_size = match response.parse(unread.bytes) {
        Ok(Status::Complete(size)) => Some(size),
        Ok(Status::Partial) if unread.can_wait => return (Framing::Incomplete, None),
        _ => None,
    };
    let Some(status) = response.code else { return (Framing::Lost, None) };
    let is_upgrade = status == 101 || method == HttpMethod::Connect && status / 100 == 2;
    let has_no_body = status < 200 || [204, 304].contains(&status) || method == HttpMethod::Head;
    let body_size = if has_no_body || is_upgrade { Some(0) } else { content_length(&headers) };
    let framing =
        head_size.zip(body_size).map_or(Framing::Lost, |(head, body)| with_body(head, body));
    (framing, (status >= 200 || is_upgrade).then_some(Response { status, is_upgrade }))
}

pub fn ends_with_last_chunk(transfer: &Transfer) -> bool {
    matches!(transfer.end.strip_suffix(b"0\r\n\r\n"), Some([] | [.., b'\n']))
}

pub fn with_body(head_size: usize, body_size: u64) -> Framing {
    Framing::Message { size: body_size.saturating_add(head_size as u64) }
}

fn header<'a>(headers: &[Header<'a>], name: &str) -> Option<&'a str> {
    let mut parsed = headers.iter().take_while(|header| !header.name.is_empty());
    str::from_utf8(parsed.find(|header| header.name.eq_ignore_ascii_case(name))?.value).ok()
}

fn content_length(headers: &[Header]) -> Option<u64> {
    header(headers, "content-length")?.parse().ok()
}
