//! The settings are the side, and how much of each transfer is seen. The pieces are transfers,
//! each after a byte that gives its direction.

use std::sync::Arc;

use stackloom_protocols::{Conversation, Observer, PoolMessage, Shapes, Side, TraceParent, Transfer};

use crate::input::{joined, pieces, settings};

const CONVERSATIONS: [&[&[u8]]; 6] = [
    &[
        b">POST /orders/7?a=b HTTP/1.1\r\nContent-Length: 2\r\ntraceparent: 00-1-2-01\r\n\r\nab",
        b"<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
    ],
    &[
        b">Q\0\0\0\x27SELECT 'a', $x$b$x$ /* c */ IN (1)\0",
        b"<Z\0\0\0\x05I",
        b">P\0\0\0\x0fs\0SELECT 1\0B\0\0\0\x07\0s\0E\0\0\0\x05\0S\0\0\0\x04",
        b"<Z\0\0\0\x05I",
    ],
    &[b">\x0b\0\0\0\x16SELECT `a`", b"<\x05\0\0\x01\0\x07\0\0\0", b">\x05\0\0\0\x17\x07\0\0\0", b"<\0"],
    &[b">*2\r\n$3\r\nGET\r\n$1\r\nk\r\n", b"<$-1\r\n"],
    &[b">\0\x26\0\0\x0e\0REQUEST_METHOD\x03\0GET\x0b\0REQUEST_URI\x02\0/a", b"<HTTP/1.1 204 \r\n\r\n"],
    &[b">\x80\x02K\x02(K\x07Nccelery.app.trace\ntrace_task_ret\nq\0(X\x03\0\0\0a.b"],
];

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |transfers: &[&[u8]]| {
        joined(&[0, 255], &transfers.iter().map(|bytes| bytes.to_vec()).collect::<Vec<_>>())
    };
    CONVERSATIONS.map(seed).into()
}

#[derive(Default)]
struct Counts {
    begun: usize,
    ended: usize,
}

impl Observer for Counts {
    type Exchange = ();

    fn begin(&mut self, _: &Arc<str>, _: Option<TraceParent>) {
        self.begun += 1;
    }

    fn end(&mut self, (): (), _: Option<u16>) {
        self.ended += 1;
    }

    fn abandon(&mut self, (): ()) {
        self.ended += 1;
    }
}

pub fn run(input: &[u8]) -> usize {
    let ([side, seen], rest) = settings(input);
    let mut conversation = Conversation::new(if side % 2 == 0 { Side::Client } else { Side::Server });
    let mut shapes = Shapes::default();
    let mut counts = Counts::default();
    for (direction, bytes) in pieces(rest).filter_map(<[u8]>::split_first) {
        let start = &bytes[..bytes.len().min(seen.into())];
        let transfer = Transfer { size: bytes.len() as u64, start, end: bytes };
        PoolMessage::parse(start, &mut shapes);
        match direction {
            b'<' => conversation.reply(&transfer, &mut counts),
            _ => conversation.request(&transfer, &mut shapes, &mut counts),
        }
    }
    conversation.close(&mut counts);
    assert_eq!(counts.begun, counts.ended);
    counts.ended
}
