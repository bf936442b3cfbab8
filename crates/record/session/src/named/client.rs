//! Finds a named session, and controls it.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use stackloom_model::Source;
use stackloom_store::Loom;

use super::Link;
use super::protocol::Request;
use super::registry::Address;
use crate::platform::user;
use crate::{DEFAULT_SOURCE, SessionMode, StagedFile, Status};

const STATUS_PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(60);
const READ_PATIENCE: Duration = Duration::from_millis(100);

/// What becomes of a session's events when it ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disposal<'a> {
    /// A file stays where it is. A ring goes to the file it was started with, or to `trace.loom`.
    Keep,
    SaveTo(&'a Path),
    Discard,
}

/// A connection to a running session.
pub struct Session {
    address: Address,
    link: Link,
}

impl Session {
    /// Root also finds those of other users, as `UID/NAME` where several have the name.
    pub fn find(name: &str) -> Result<Self> {
        let (owner, name) = match name.split_once('/').map(|(uid, name)| (uid.parse().ok(), name)) {
            Some((Some(uid), name)) => (Some(uid), name),
            _ => (None, name),
        };
        let own = Address::own(name)?;
        let (alike, others): (Vec<_>, Vec<_>) = Address::all().into_iter().partition(|address| {
            address.name == name && owner.is_none_or(|uid: u32| uid == address.owner)
        });
        let mut found = Vec::new();
        for session in alike.into_iter().filter_map(Self::connect) {
            if session.address.owner == user() {
                return Ok(session);
            }
            found.push(session);
        }
        if found.len() == 1 {
            return Ok(found.remove(0));
        }
        if !found.is_empty() {
            let names: Vec<_> = found.iter().map(Self::name).collect();
            bail!("several users have a session {name}; say {}", names.join(" or "));
        }
        if let Some(Status { ended: Some(reason), error, .. }) = last_status(&own) {
            let cause = error.unwrap_or(reason);
            bail!(
                "the session {name} has ended: {cause}\n`stackloom stop {name}` tells what it left."
            );
        }
        let hint = stackloom_wprp::suggestion(name, others.iter().map(|other| other.name.as_str()));
        bail!("no session is named {name}{hint}\n`stackloom status` lists those that are running.")
    }

    /// Those that this user may see.
    pub fn all() -> Vec<Self> {
        let addresses = Address::all();
        let count = addresses.len();
        let sessions: Vec<_> = addresses.into_iter().filter_map(Self::connect).collect();
        if sessions.len() < count {
            // Dead sockets do no harm, so neither does failing to remove them.
            let _ = Address::sweep();
        }
        sessions
    }

    fn connect(address: Address) -> Option<Self> {
        Some(Self { link: address.connect()?, address })
    }

    /// With the owner's id before it, if that is another user.
    pub fn name(&self) -> String {
        let Address { name, owner } = &self.address;
        if *owner == user() { name.clone() } else { format!("{owner}/{name}") }
    }

    pub fn status(&mut self) -> Result<Status> {
        self.ask(&Request::Status)
    }

    /// As [`crate::Control::set_enabled`].
    pub fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<()> {
        self.ask(&Request::Enable(provider.into(), enabled))
    }

    pub fn mark(&mut self, text: &str) -> Result<()> {
        self.ask(&Request::Mark(text.into()))
    }

    /// Writes the ring as it is now. The recording goes on, with no gap.
    pub fn snapshot(&mut self, out: impl Write) -> Result<()> {
        self.ask::<()>(&Request::Save)?;
        self.link.receive_blocks(out)
    }

    /// The events from now on.
    pub fn follow(mut self) -> Result<Box<dyn Source>> {
        self.ask::<()>(&Request::Follow)?;
        let socket = self.link.socket().try_clone()?;
        let stream = Loom::open(self.link.0, None)?;
        socket.set_read_timeout(Some(READ_PATIENCE))?;
        Ok(Box::new(stream))
    }

    /// Ends the session of this name, or collects one that has ended by itself. The name is free
    /// afterwards. If a ring cannot be saved, its session stays. The file of one that has
    /// ended is never discarded, since its name may have passed to a newer trace.
    pub fn end(name: &str, disposal: Disposal) -> Result<Status> {
        Self::find(name).and_then(|session| session.close(disposal)).or_else(|error| {
            let Ok(address) = Address::own(name) else { return Err(error) };
            let mut status = last_status(&address).ok_or(error)?;
            match (disposal, status.file.clone()) {
                (Disposal::SaveTo(path), file) if !is_same_path(path, &file) => {
                    let file = file.context(KEEPS_NOTHING)?;
                    let copy = |out: &mut _| {
                        Ok(std::io::copy(&mut std::fs::File::open(file)?, out).map(drop)?)
                    };
                    status.file = Some(StagedFile::create(path)?.fill(copy)?);
                }
                _ => {}
            }
            address.last_status_path().map(std::fs::remove_file).transpose()?;
            Ok(status)
        })
    }

    fn close(mut self, disposal: Disposal) -> Result<Status> {
        if disposal == Disposal::Discard {
            return Ok(Status { file: None, ..self.ask(&Request::Close(true))? });
        }
        let Status { mode, file, .. } = self.status()?;
        // Another user's recorder does not get to choose where root writes.
        let own_file = file.as_deref().filter(|_| self.address.owner == user());
        let path = match (disposal, mode) {
            (Disposal::SaveTo(path), SessionMode::File) if is_same_path(path, &file) => None,
            (Disposal::SaveTo(path), _) => Some(path),
            (_, SessionMode::Memory) => Some(own_file.unwrap_or(DEFAULT_SOURCE.as_ref())),
            _ => None,
        };
        ensure!(path.is_none() || mode != SessionMode::Live, KEEPS_NOTHING);
        ensure!(path.is_none() || !file.as_deref().is_some_and(Path::is_dir), ROTATES);
        let staged = path.map(StagedFile::create).transpose()?;
        self.ask::<Status>(&Request::Halt)?;
        let saved = staged.map(|staged| staged.fill(|file| self.snapshot(file))).transpose()?;
        let mut status: Status = self.ask(&Request::Close(false))?;
        if let Some(path) = saved {
            (status.file_bytes, status.file) = (path.metadata()?.len(), Some(path));
        }
        Ok(status)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let patience = if matches!(request, Request::Status) { STATUS_PATIENCE } else { PATIENCE };
        self.link.socket().set_read_timeout(Some(patience))?;
        let reply = self.link.send(request).and_then(|()| self.link.receive::<Result<T, String>>());
        let pid = self.link.peer()?.pid();
        let reply = reply.with_context(|| format!("session {} (pid {pid})", self.name()))?;
        reply.map_err(|error| anyhow!(error))
    }
}

const ROTATES: &str =
    "the session writes a folder; stop it without -o, and `export --format loom` that";
const KEEPS_NOTHING: &str = "the session keeps no events to save; stop it without -o";

fn is_same_path(path: &Path, other: &Option<std::path::PathBuf>) -> bool {
    path.canonicalize()
        .is_ok_and(|path| other.as_ref().is_some_and(|o| o.canonicalize().ok() == Some(path)))
}

fn last_status(address: &Address) -> Option<Status> {
    serde_json::from_slice(&std::fs::read(address.last_status_path()?).ok()?).ok()
}
