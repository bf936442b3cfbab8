//! Answers for a named recording.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Link;
use super::protocol::Request;
use super::registry::{Address, Claim};
use crate::{Control, Recorder, SessionMode, Status};

/// How long readers that lag behind get, after the end, to take what is queued for them.
const DRAINING_TIME: Duration = Duration::from_secs(10);

enum Message {
    /// The recording is over, or a client that halted it has left.
    Ended,
    /// With whether to discard the file, and the client that waits for the name to be free.
    Close(bool, Option<Link>),
}

/// Holds a session's name from before its recording starts, so that no two can race for it.
pub struct Server {
    address: Address,
    listener: UnixListener,
    claim: Claim,
    sender: Sender<Message>,
    inbox: Receiver<Message>,
}

impl Server {
    /// Fails if a running session of this user's has the name.
    pub fn claim(name: &str) -> Result<Self> {
        let address = Address::own(name)?;
        let ((listener, claim), (sender, inbox)) = (address.claim()?, channel());
        Ok(Self { address, listener, claim, sender, inbox })
    }

    /// A function that ends [`Self::serve`] from another thread.
    pub fn closer(&self) -> impl Fn() + Send + Sync + use<> {
        let sender = self.sender.clone();
        move || drop(sender.send(Message::Close(false, None)))
    }

    /// Returns when the session is stopped or cancelled, or its recording has ended by itself. A
    /// ring that has no file to go to outlasts its recording, until somebody saves or discards it.
    pub fn serve(self, recorder: Recorder) -> Result<Status> {
        let Self { address, listener, claim, sender, inbox } = self;
        let control = recorder.control().clone();
        let responder = Responder { address, control, sender, stopping_clients: Arc::default() };
        let (accepting, waiting) = (responder.clone(), responder.clone());
        thread::spawn(move || accepting.accept(&listener));
        thread::spawn(move || {
            waiting.control.wait();
            waiting.sender.send(Message::Ended).is_ok()
        });

        let Responder { address, control, stopping_clients, .. } = &responder;

        let (result, client) = loop {
            match inbox.recv()? {
                Message::Ended if stopping_clients.load(SeqCst) > 0 => {}
                Message::Ended => match responder.settle() {
                    Ok(status) if status.mode != SessionMode::Memory || status.file.is_some() => {
                        if let Some(path) = address.last_status_path() {
                            // On a full disk `stop` then finds no session, which is still true.
                            let _ = std::fs::write(path, serde_json::to_vec(&status)?);
                        }
                        break (Ok(status), None);
                    }
                    // The ring waits to be saved or discarded.
                    _ => {}
                },
                Message::Close(discard, client) => {
                    control.stop();
                    control.wait();
                    break match &client {
                        _ if discard => (control.discard().map(|()| responder.status()), client),
                        None => (responder.settle(), None),
                        _ => (Ok(responder.status()), client),
                    };
                }
            }
        };
        drop(claim);
        if let Some(client) = client {
            let _ = client.send_result(&result);
        }
        let ended = Instant::now();
        while control.has_listeners() && ended.elapsed() < DRAINING_TIME {
            thread::sleep(Duration::from_millis(10));
        }
        result
    }
}

#[derive(Clone)]
struct Responder {
    address: Address,
    control: Control,
    sender: Sender<Message>,
    /// Clients that are in the middle of stopping the session.
    stopping_clients: Arc<AtomicUsize>,
}

impl Responder {
    fn status(&self) -> Status {
        Status { name: self.address.name.clone(), ..self.control.status() }
    }

    /// Saves a ring that has a file to go to.
    fn settle(&self) -> Result<Status> {
        let mut status = self.status();
        if status.mode == SessionMode::Memory && status.file.is_some() {
            let size = self.control.save_ring()?;
            status.file_bytes =
                size.context("the ring could not be saved; name another file with -o")?;
        }
        Ok(status)
    }

    fn accept(&self, listener: &UnixListener) {
        for socket in listener.incoming() {
            let responder = self.clone();
            let spawned = socket.and_then(|socket| {
                thread::Builder::new().name("client".into()).spawn(move || {
                    let mut has_halted = false;
                    // A client that leaves is no concern of the recording's.
                    let _ = responder.respond(Link::new(socket), &mut has_halted);
                    if has_halted {
                        responder.stopping_clients.fetch_sub(1, SeqCst);
                        let _ = responder.sender.send(Message::Ended);
                    }
                })
            });
            if spawned.is_err() {
                // Out of descriptors or threads, until some client leaves.
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn respond(&self, mut link: Link, has_halted: &mut bool) -> Result<()> {
        let (peer, control) = (link.peer()?, &self.control);
        ensure!(
            [0, self.address.owner].contains(&peer.uid()),
            "only the owner and root are served"
        );
        loop {
            match link.receive()? {
                Request::Status => link.send_result(&Ok(self.status()))?,
                Request::Enable(name, on) => link.send_result(&control.set_enabled(&name, on))?,
                Request::Mark(text) => link.send_result(&control.mark(&text))?,
                Request::Follow => {
                    let pour = reply(&link, control.subscribe(peer.pid() as u32))?;
                    pour(Box::new(link.0.into_inner()));
                    return Ok(());
                }
                Request::Save => {
                    let contents = reply(&link, control.contents())?;
                    link.send_blocks(|out| contents.write_to(out))?;
                }
                Request::Halt => {
                    if !std::mem::replace(has_halted, true) {
                        self.stopping_clients.fetch_add(1, SeqCst);
                    }
                    control.stop();
                    control.wait();
                    link.send_result(&Ok(self.status()))?;
                }
                Request::Close(discard) => {
                    // It stays counted, or an `Ended` that is still queued would leave it unanswered.
                    *has_halted = false;
                    let _ = self.sender.send(Message::Close(discard, Some(link)));
                    return Ok(());
                }
            }
        }
    }
}

/// Tells the client whether a stream follows.
fn reply<T>(link: &Link, stream: Result<T>) -> Result<T> {
    link.send(&stream.as_ref().map(drop).map_err(|error| format!("{error:#}")))?;
    stream
}
