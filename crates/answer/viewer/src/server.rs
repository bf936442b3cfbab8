//! Serves the page and its answers on loopback, to whoever has the address.

use std::io::{Cursor, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::FairMutex;
use stackloom_analysis::SourceFiles;
use tiny_http::{Header, Method, Request, Response};

use crate::answers::Question;
use crate::index::Index;

const LONGEST_QUESTION: usize = 1 << 16;
const DETAIL: usize = 12_000;

/// An index that one thread fills while another answers from it. The lock is fair, so that the
/// filling thread cannot take every turn.
pub type Shared = Arc<FairMutex<Index>>;

pub struct Server {
    http: tiny_http::Server,
    port: u16,
    token: String,
    /// It leads to the page once. A browser's command line, which any user can read, gets this.
    ticket: Option<String>,
    sources: SourceFiles,
}

fn secret() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Takes as long wherever the two differ.
fn is_secret(given: &str, secret: &str) -> bool {
    given.len() == secret.len()
        && given.bytes().zip(secret.bytes()).fold(0, |any, (a, b)| any | (a ^ b)) == 0
}

type Reply = Response<Cursor<Vec<u8>>>;

fn header(name: &str, value: &str) -> Header {
    Header::from_bytes(name, value).expect("the headers are ASCII")
}

fn reply(status: u16, content_type: &str, body: String) -> Reply {
    let headers = [
        ("Content-Type", &*format!("{content_type}; charset=utf-8")),
        ("Cache-Control", "no-store"),
        ("X-Content-Type-Options", "nosniff"),
        ("Content-Security-Policy", "frame-ancestors 'none'"),
    ];
    let response =
        Response::from_data(body).with_status_code(status).with_chunked_threshold(usize::MAX);
    headers
        .iter()
        .fold(response, |response, (name, value)| response.with_header(header(name, value)))
}

fn refusal(status: u16, reason: impl ToString) -> Reply {
    reply(status, "text/plain", reason.to_string())
}

impl Server {
    /// Port 0 is any that is free.
    pub fn bind(port: u16, sources: SourceFiles) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
        let port = listener.local_addr()?.port();
        let http =
            tiny_http::Server::from_listener(listener, None).map_err(anyhow::Error::from_boxed)?;
        Ok(Self { http, port, token: secret(), ticket: None, sources })
    }

    pub fn address(&self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.token)
    }

    /// An address that works once.
    pub fn ticket(&mut self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.ticket.insert(secret()))
    }

    pub fn run(mut self, index: &Shared) -> Result<()> {
        loop {
            let mut request = self.http.recv()?;
            let reply = self.reply(&mut request, index);
            // A page that has gone needs no answer.
            let _ = request.respond(reply);
        }
    }

    fn reply(&mut self, request: &mut Request, index: &Shared) -> Reply {
        // Another name is a site that has pointed its DNS at this machine. The port may be a tunnel's.
        let host = request.headers().iter().find(|header| header.field.equiv("Host"));
        let host = host.map(|host| host.value.as_str().split(':').next().unwrap_or_default());
        if !host.is_some_and(|host| host == "127.0.0.1" || host.eq_ignore_ascii_case("localhost")) {
            return refusal(403, "The viewer answers only to 127.0.0.1 and localhost.");
        }
        let path = request.url().split('?').next().unwrap_or_default().trim_start_matches('/');
        let (token, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let is_ticket = self.ticket.take_if(|ticket| is_secret(token, ticket)).is_some();
        if !is_ticket && !is_secret(token, &self.token) {
            return refusal(403, "Use the whole address that “stackloom view” printed.");
        }
        match (request.method(), rest) {
            _ if is_ticket || rest.is_empty() => {
                refusal(303, "").with_header(header("Location", &format!("/{}/", self.token)))
            }
            (Method::Get | Method::Head, "/") => reply(200, "text/html", crate::page::served()),
            (Method::Post, "/ask") => match self.answer(request, index) {
                Ok(answer) => reply(200, "application/json", answer),
                Err(error) => refusal(400, error),
            },
            _ => refusal(404, "There is no such page."),
        }
    }

    fn answer(&self, request: &mut Request, index: &Shared) -> Result<String> {
        let question: Question =
            serde_json::from_reader(request.as_reader().take(LONGEST_QUESTION as u64))?;
        let mut index = index.lock();
        index.catch_up();
        index.answer(&question, &self.sources, DETAIL)
    }
}
