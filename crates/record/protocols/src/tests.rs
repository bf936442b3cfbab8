use std::sync::Arc;

use crate::sql::Dialect::{MySql, Postgres};
use crate::{Conversation, Observer, PoolMessage, Shapes, Side, TraceParent, Transfer};

/// In the direction of the request, or of the reply.
#[derive(Clone)]
enum Step {
    Ask(Vec<u8>),
    Answer(Vec<u8>),
}

fn ask(bytes: impl AsRef<[u8]>) -> Step {
    Step::Ask(bytes.as_ref().into())
}

fn answer(bytes: impl AsRef<[u8]>) -> Step {
    Step::Answer(bytes.as_ref().into())
}

#[derive(Default)]
struct Log {
    last_reply: usize,
    lines: Vec<String>,
}

impl Observer for Log {
    type Exchange = String;

    fn begin(&mut self, name: &Arc<str>, parent: Option<TraceParent>) -> String {
        parent.map_or(name.to_string(), |parent| format!("{name} {:x}", parent.trace_id))
    }

    fn end(&mut self, name: String, status: Option<u16>) {
        let status = status.map_or(String::new(), |status| format!(" {status}"));
        self.lines.push(format!("{name}{status} @{}", self.last_reply));
    }

    fn abandon(&mut self, name: String) {
        self.lines.push(format!("{name} abandoned"));
    }
}

/// Each exchange, with the number of the step that ended it. Of a step, `seen` bytes are seen.
fn follow(side: Side, steps: &[Step], seen: usize) -> Vec<String> {
    let mut conversation = Conversation::new(side);
    let mut shapes = Shapes::default();
    let mut log = Log::default();
    for (number, step) in steps.iter().enumerate() {
        let (Step::Ask(bytes) | Step::Answer(bytes)) = step;
        let start = &bytes[..bytes.len().min(seen)];
        let end = &bytes[bytes.len().saturating_sub(8)..];
        let transfer = Transfer { size: bytes.len() as u64, start, end };
        match step {
            Step::Ask(_) => conversation.request(&transfer, &mut shapes, &mut log),
            Step::Answer(_) => {
                log.last_reply = number;
                conversation.reply(&transfer, &mut log);
            }
        }
    }
    conversation.close(&mut log);
    log.lines
}

fn on_both_sides(steps: &[Step], expected: &[&str]) {
    for side in [Side::Client, Side::Server] {
        assert_eq!(follow(side, steps, 4096), expected, "{side:?}");
    }
}

fn postgres(messages: &[(u8, &str)]) -> Vec<u8> {
    let framed = |&(kind, body): &(u8, &str)| {
        [&[kind], &(body.len() as u32 + 4).to_be_bytes()[..], body.as_bytes()].concat()
    };
    messages.iter().flat_map(framed).collect()
}

fn mysql(number: u8, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes()[..3], &[number], body].concat()
}

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

#[test]
fn http_exchanges_end_with_their_last_bytes() {
    let traced = "traceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let steps = [
        ask(format!("GET /orders/17?key=1 HTTP/1.1\r\n{traced}\r\n\r\n")),
        answer("HTTP/1.1 404 Not Found\r\n"),
        answer("content-length: 9000\r\n\r\n"),
        answer("x".repeat(9000)),
        ask("POST /upload HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 24\r\n\r\n"),
        answer("HTTP/1.1 100 Continue\r\n\r\n"),
        ask("GET /inside HTTP/1.1\r\n\r\n"),
        answer("HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"),
        answer("0\r\n\r\n"),
        ask("HEAD / HTTP/1.1\r\n\r\nGET /second HTTP/1.1\r\n\r\n"),
        answer(format!("HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n{OK}")),
        ask("GET /old HTTP/1.0\r\n\r\nGET /never HTTP/1.0\r\n\r\n"),
        answer("HTTP/1.0 200 OK\r\n\r\n"),
        answer("until the connection closes"),
    ];
    let expected = [
        "GET /orders/{id} 4bf92f3577b34da6a3ce929d0e0e4736 404 @3",
        "POST /upload 201 @8",
        "HEAD / 200 @10",
        "GET /second 200 @10",
        "GET /old 200 @13",
        "GET /never abandoned",
    ];
    on_both_sides(&steps, &expected);
}

#[test]
fn what_follows_an_upgrade_is_no_request() {
    let upgrade = answer("HTTP/1.1 101 Switching Protocols\r\n\r\n");
    let steps =
        [ask("GET /chat HTTP/1.1\r\n\r\n"), upgrade, ask("GET /a HTTP/1.1\r\n\r\n"), answer(OK)];
    on_both_sides(&steps, &["GET /chat 101 @1"]);
}

#[test]
fn postgres_statements_are_named_however_they_are_sent() {
    let ready = || answer(postgres(&[(b'C', "SELECT 1\0"), (b'Z', "I")]));
    let run = |statement| [(b'B', statement), (b'E', "\0\0\0\0\0")];
    let steps = [
        ask(postgres(&[(b'Q', "SELECT * FROM orders WHERE id = 7\0")])),
        answer(postgres(&[(b'D', &"row".repeat(3000))])),
        answer(postgres(&[(b'D', &"row".repeat(3000)), (b'Z', "I")])),
        ask(postgres(&[
            (b'P', "s1\0DELETE FROM a WHERE b = $1\0\0\0"),
            (b'D', "Ss1\0"),
            (b'H', ""),
        ])),
        answer(postgres(&[(b'1', "")])),
        ask(postgres(&[&run("\0s1\0")[..], &run("\0s1\0"), &[(b'S', "")]].concat())),
        ready(),
        ask(postgres(&[&run("\0s0\0")[..], &[(b'S', "")]].concat())),
        ready(),
    ];
    let expected = [
        "SELECT * FROM orders WHERE id = ? @2",
        "PREPARE DELETE FROM a WHERE b = ? @4",
        "DELETE FROM a WHERE b = ? @6",
        "DELETE FROM a WHERE b = ? @6",
        "EXECUTE (prepared earlier) @8",
    ];
    on_both_sides(&steps, &expected);
}

#[test]
fn the_start_of_a_session_with_postgres_is_named_without_its_user() {
    let tls = ask(b"\0\0\0\x08\x04\xd2\x16\x2f");
    let steps = [tls, answer("N"), ask("\0\0\0\x12\0\x03\0\0user\0ann\0\0"), answer("R")];
    assert_eq!(follow(Side::Client, &steps, 4096), ["CONNECT @1", "CONNECT @3"]);
}

#[test]
fn mysql_statements_are_named_also_when_the_header_is_read_alone() {
    let query = mysql(0, b"\x03SELECT `a` FROM t WHERE b = \"x\"");
    let steps = [
        ask(&query[..4]),
        ask(&query[4..]),
        answer(mysql(1, b"\x01")),
        ask(mysql(0, b"\x16UPDATE t SET a = ?")),
        answer(mysql(1, b"\0\x07\0\0\0")),
        ask(mysql(0, b"\x17\x07\0\0\0")),
        answer(mysql(1, b"\0")),
    ];
    let expected = [
        "SELECT `a` FROM t WHERE b = ? @2",
        "PREPARE UPDATE t SET a = ? @4",
        "UPDATE t SET a = ? @6",
    ];
    assert_eq!(follow(Side::Server, &steps, 4096), expected);
}

#[test]
fn a_redis_server_is_not_slow_when_it_is_asked_to_wait() {
    let steps = [
        ask("*2\r\n$3\r\nget\r\n$1\r\nk\r\n*1\r\n$4\r\nPING\r\n"),
        answer("$-1\r\n+PONG\r\n"),
        ask("*3\r\n$5\r\nBRPOP\r\n$1\r\nk\r\n$1\r\n1\r\n"),
        answer("*-1\r\n"),
    ];
    assert_eq!(follow(Side::Client, &steps, 4096), ["GET @1", "PING @1", "BRPOP @3"]);
    assert_eq!(follow(Side::Server, &steps, 4096), ["GET @1", "PING @1"]);
}

#[test]
fn an_unknown_protocol_gives_a_client_its_turns() {
    let steps = [ask("\x17\x03\x03a"), ask("b"), answer("c"), answer("d"), ask("e"), answer("f")];
    assert_eq!(follow(Side::Client, &steps, 4096), [" @3", " @5"]);
    assert_eq!(follow(Side::Server, &steps, 4096), [""; 0]);
}

fn uwsgi(variables: &[&str]) -> Vec<u8> {
    let sized = |text: &[u8]| [&(text.len() as u16).to_le_bytes(), text].concat();
    let block = sized(&Vec::from_iter(variables.iter().flat_map(|text| sized(text.as_bytes()))));
    [&[0], &block[..2], &[0], &block[2..]].concat()
}

#[test]
fn a_request_to_uwsgi_is_one_of_http() {
    let head = uwsgi(&["REQUEST_METHOD", "PUT", "CONTENT_LENGTH", "2", "REQUEST_URI", "/a/7?b"]);
    let steps = [ask(&head[..4]), ask(&head[4..]), ask("ab"), answer(OK)];
    assert_eq!(follow(Side::Server, &steps, 4096), ["PUT /a/{id} 200 @3"]);
}

#[test]
fn a_job_of_celery_is_named_for_its_task_in_each_protocol_of_pickle() {
    let parse = |bytes: &[u8]| PoolMessage::parse(bytes, &mut Shapes::default());
    let newer = b"\x80\x05\x95Y\0\0\0\0\0\0\0K\x02(K\x07N\x8c\x10celery.app.trace\x94\
                  \x8c\x0ffast_trace_task\x94\x93\x94(\x8c\x03a.b\x94\x8c\x06secret";
    let older = b"\x80\x02K\x02(K\x07Nccelery.app.trace\ntrace_task_ret\nq\0(X\x03\0\0\0a.bq";
    for job in [&newer[..], older] {
        assert_eq!(parse(job), Some(PoolMessage::Task("a.b".into())));
    }
    assert_eq!(parse(b"\0\0\0\x20\x80\x02K\x01(K\x07N"), Some(PoolMessage::Result));
    assert_eq!(parse(b"\0\0\0\x20\x80\x02K\x00(K\x07N"), None);
}

/// Statements are put together from pieces at random, and cut anywhere. Each piece is whole, so the
/// secrets lie within values and comments however a server treats a backslash.
#[test]
fn no_secret_survives_in_a_random_statement() {
    let rounds = std::env::var("STACKLOOM_TEST_ROUNDS").map_or(3000, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let code = ["a", " ", ",", "(", ")", "=", "t.b", "\n", " - ", "1", "é", "::", " @", " <> "];
    let inside = ["secret", " ", "--", "/*", "*/", "$$", "$a", "#", "\n", ";", "é", "\\\\", "`"];
    for _ in 0..rounds {
        let dialect = if random.bool() { Postgres } else { MySql };
        let (quotes, comments): (&[_], &[_]) = match dialect {
            Postgres => (&["'", "E'", "U&'", "N'", "$q$"], &[("--", "\n"), ("/*", "*/")]),
            MySql => (&["'", "\"", "N'", "_utf8'"], &[("-- ", "\n"), ("#", "\n"), ("/*", "*/")]),
        };
        let mut text = String::from("SELECT ");
        for _ in 0..random.usize(..12) {
            text.extend(random.choice(code));
            let mut filling = |piece_count| -> Vec<_> {
                (0..piece_count).filter_map(|_| random.choice(inside)).collect()
            };
            let (value, mut remark) = (filling(4).concat(), filling(3));
            remark.retain(|piece| !["\n", "/*", "*/"].contains(piece));
            let open = quotes[random.usize(..quotes.len())];
            let close = if open == "$q$" { open } else { &open[open.len() - 1..] };
            let escape = ["", close, "\\"][random.usize(..3)];
            let (start, end) = comments[random.usize(..comments.len())];
            text += &match random.u8(..3) {
                0 => format!(" {start} {} '\" secret {end}", remark.concat()),
                1 if open != "$q$" && !escape.is_empty() => {
                    format!(" {open}{value}{escape}{close} secret{close} ")
                }
                _ => format!(" {open}{value}{close} "),
            };
        }
        for end in [text.len(), random.usize(..text.len())] {
            let shape = Shapes::default().statement(&text.as_bytes()[..end], dialect);
            assert!(!shape.contains("sec"), "{text:?} gave {shape:?}");
        }
    }
}

#[test]
fn a_route_keeps_only_words() {
    for (target, expected) in [
        ("/api/v2/line-items/", "GET /api/v2/line-items/"),
        ("/.well-known/getUser/app.js", "GET /.well-known/getUser/app.js"),
        ("/u/ann@example.com/example.com/10.0.0.1", "GET /u/{id}/{id}/{id}"),
        ("/t/deadbeef/xKqPzRwb/user42/a%20b/a;b=c", "GET /t/{id}/{id}/{id}/{id}/{id}"),
        ("http://ann:pass/word@host/a?b/c", "GET /a"),
        ("*", "GET"),
    ] {
        assert_eq!(*Shapes::default().route("GET", target), *expected);
    }
}

#[test]
fn the_number_of_names_is_bounded() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = || (0..6).map(|_| random.lowercase()).collect::<String>();
    let mut shapes = Shapes::default();
    let users: std::collections::BTreeSet<_> =
        (0..5000).map(|_| shapes.route("GET", &format!("/users/{}/cart", word()))).collect();
    assert!(users.len() == 65 && users.contains("GET /users/{id}/cart"));
    let tables: std::collections::BTreeSet<_> = (0..9000)
        .map(|_| shapes.statement(format!("SELECT a FROM {}", word()).as_bytes(), Postgres))
        .collect();
    assert!(tables.len() < 4096 && tables.contains("SELECT (other)"));
}

#[test]
fn a_statement_keeps_no_value() {
    for (dialect, text, expected) in [
        (
            Postgres,
            "UPDATE items\n  SET price = price + 1.5e-3 WHERE id = -7;",
            "UPDATE items SET price = price + ? WHERE id = ?",
        ),
        (
            Postgres,
            "SELECT \"t\".a FROM t WHERE b IN (1, 'it''s', $3) /* ann */ LIMIT 5",
            "SELECT \"t\".a FROM t WHERE b IN (?) LIMIT ?",
        ),
        (
            Postgres,
            "INSERT INTO t VALUES (1, true), (2, $x$a$b$x$), (3, E'c')",
            "INSERT INTO t VALUES (?)",
        ),
        (Postgres, "SELECT 'a\\' , ' secret '", "SELECT …"),
        (Postgres, "SELECT /* /* */ secret */ 1", "SELECT ?"),
        (Postgres, "SELECT /* /* */ secret", "SELECT …"),
        (Postgres, "SELECT 12secret, U&'secret', $secret", "SELECT ?, ?, ?"),
        (MySql, "SELECT /*!99999 secret */ 1", "SELECT …"),
        (MySql, "SELECT 12secret, N'secret', x'5ec2e7', ?", "SELECT ?, ?, ?, ?"),
        (Postgres, "select 1; set app.key = secret", "select ?"),
        (Postgres, "ALTER USER ann PASSWORD secret", "ALTER"),
        (Postgres, "secret", "SQL"),
        (MySql, "SELECT 1--'\nsecret' # secret", "SELECT ?--?"),
        (MySql, "SELECT 0xDEAD, _binary'a', \"secret\"", "SELECT ?, ?, ?"),
    ] {
        assert_eq!(*Shapes::default().statement(text.as_bytes(), dialect), *expected);
    }
}

#[test]
fn no_secret_survives_however_the_traffic_is_cut_or_joined() {
    let sql = "SELECT a FROM t WHERE b = 'x'' secret' AND c = $q$ secret $q$ -- secret\0";
    let messages = [
        b"POST /a/secret7?secret HTTP/1.1\r\nCookie: secret\r\nContent-Length: 6\r\n\r\nsecret"
            .to_vec(),
        postgres(&[(b'Q', sql)]),
        postgres(&[
            (b'P', &format!("secret\0{sql}")),
            (b'B', "\0secret\0secret"),
            (b'E', "\0"),
            (b'S', ""),
        ]),
        mysql(0, b"\x03SELECT 'a\\' secret', \"secret\" # secret"),
        uwsgi(&["QUERY_STRING", "secret", "REQUEST_METHOD", "GET", "REQUEST_URI", "/a?secret"]),
        b"*3\r\n$4\r\nAUTH\r\n$6\r\nsecret\r\n$6\r\nsecret\r\n".to_vec(),
    ];
    let mut names = 0;
    for message in &messages {
        for cut in 0..message.len() {
            let (start, rest) = message.split_at(cut);
            let steps = [
                ask(message),
                answer(OK),
                ask(start),
                ask(rest),
                answer(OK),
                ask(rest),
                answer(OK),
            ];
            for (first, seen) in [(0, 4096), (0, cut), (2, 4096), (3, 4096)] {
                for side in [Side::Client, Side::Server] {
                    let lines = follow(side, &steps[first..], seen);
                    assert!(!lines.concat().to_lowercase().contains("secr"), "{lines:?}");
                    names += lines.len();
                }
            }
        }
    }
    assert!(names > 1000);
}
