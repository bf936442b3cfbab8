//! Answers for a named recording.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Link;
use super::protocol::Request;
use super::registry::{Address, Claim};
use crate::{Control, Recorder, SessionMode, StagedFile, Status};

/// How long readers that lag behind get, after the end, to take what is queued for them.
const FAREWELL: Duration = Duration::from_secs(10);

enum Cue {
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
    cue: Sender<Cue>,
    cues: Receiver<Cue>,
}

impl Server {
    /// Fails if a running session of this user's has the name.
    pub fn claim(name: &str) -> Result<Self> {
        let address = Address::own(name)?;
        let ((listener, claim), (cue, cues)) = (address.claim()?, channel());
        Ok(Self { address, listener, claim, cue, cues })
    }

    /// A function that ends [`Self::serve`] from another thread.
    pub fn closer(&self) -> impl Fn() + Send + Sync + use<> {
        let cue = self.cue.clone();
        move || drop(cue.send(Cue::Close(false, None)))
    }

    /// Returns when the session is stopped or cancelled, or its recording has ended by itself. A
    /// ring that has no file to go to outlasts its recording, until somebody saves or discards it.
    pub fn serve(self, recorder: Recorder) -> Result<Status> {
        let Self { address, listener, claim, cue, cues } = self;
        let control = recorder.control().clone();
        let attendant = Attendant { address, control, cue, halters: Arc::default() };
        let (accepting, waiting) = (attendant.clone(), attendant.clone());
        thread::spawn(move || accepting.accept(&listener));
        thread::spawn(move || {
            waiting.control.wait();
            waiting.cue.send(Cue::Ended).is_ok()
        });

        let Attendant { address, control, halters, .. } = &attendant;

        let (result, client) = loop {
            match cues.recv()? {
                Cue::Ended if halters.load(SeqCst) > 0 => {}
                Cue::Ended => match attendant.settle() {
                    Ok(status) if status.mode != SessionMode::Memory || status.file.is_some() => {
                        if let Some(path) = address.epitaph() {
                            // On a full disk `stop` then finds no session, which is still true.
                            let _ = std::fs::write(path, serde_json::to_vec(&status)?);
                        }
                        break (Ok(status), None);
                    }
                    // The ring waits to be saved or discarded.
                    _ => {}
                },
                Cue::Close(discard, client) => {
                    control.stop();
                    control.wait();
                    break match &client {
                        _ if discard => (control.discard().map(|()| attendant.status()), client),
                        None => (attendant.settle(), None),
                        _ => (Ok(attendant.status()), client),
                    };
                }
            }
        };
        drop(claim);
        if let Some(client) = client {
            let _ = client.send_result(&result);
        }
        let ended = Instant::now();
        while control.has_listeners() && ended.elapsed() < FAREWELL {
            thread::sleep(Duration::from_millis(10));
        }
        result
    }
}

#[derive(Clone)]
struct Attendant {
    address: Address,
    control: Control,
    cue: Sender<Cue>,
    /// Clients that are in the middle of stopping the session.
    halters: Arc<AtomicUsize>,
}

impl Attendant {
    fn status(&self) -> Status {
        Status { name: self.address.name.clone(), ..self.control.status() }
    }

    /// Saves a ring that has a file to go to.
    fn settle(&self) -> Result<Status> {
        let mut status = self.status();
        if let (SessionMode::Memory, Some(path)) = (status.mode, &status.file) {
            let saved = StagedFile::create(path)?.fill(|file| self.control.save(file))?;
            status.file_bytes = saved.metadata()?.len();
        }
        Ok(status)
    }

    fn accept(&self, listener: &UnixListener) {
        for socket in listener.incoming() {
            let attendant = self.clone();
            let spawned = socket.and_then(|socket| {
                thread::Builder::new().name("client".into()).spawn(move || {
                    let mut has_halted = false;
                    // A client that leaves is no concern of the recording's.
                    let _ = attendant.attend(Link::new(socket), &mut has_halted);
                    if has_halted {
                        attendant.halters.fetch_sub(1, SeqCst);
                        let _ = attendant.cue.send(Cue::Ended);
                    }
                })
            });
            if spawned.is_err() {
                // Out of descriptors or threads, until some client leaves.
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn attend(&self, mut link: Link, has_halted: &mut bool) -> Result<()> {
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
                        self.halters.fetch_add(1, SeqCst);
                    }
                    control.stop();
                    control.wait();
                    link.send_result(&Ok(self.status()))?;
                }
                Request::Close(discard) => {
                    let _ = self.cue.send(Cue::Close(discard, Some(link)));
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
