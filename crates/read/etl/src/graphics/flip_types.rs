//! Frames that a driver generates without a present: it shows one flip several times over, and says
//! each time what it shows.

use rustc_hash::FxHashMap;
use stackloom_model::{Fate, FrameType, Nanos, Present};

use super::{Flight, Id, Presents};

/// No driver shows nearly so many for one flip.
const MOST_SHOWINGS: usize = 64;

/// A display, and a layer of it.
pub type Plane = (u64, u64);
pub type Showing = (Nanos, FrameType);

#[derive(Default)]
pub struct FlipTypes {
    /// The driver's id for each plane's latest flip, and the presents that this shows.
    flips: FxHashMap<Plane, (u64, Vec<Id>)>,
    /// What the driver said before the kernel had told of the flip with that id.
    early: FxHashMap<Plane, (u64, Showing)>,
    pub has_any: bool,
}

impl Presents {
    /// The plane's earlier flip is shown no more.
    pub(super) fn plane_flipped(&mut self, plane: Plane, flip_id: u64, sequence: u64) {
        let mut shown = Vec::from_iter(self.of_sequence(sequence, None));
        let flight = shown.first().and_then(|&id| self.get(id));
        shown.extend(flight.map(|flight| flight.carried.clone()).unwrap_or_default());
        for &id in &shown {
            self.get(id).into_iter().for_each(|flight| flight.may_be_shown_again = true);
        }
        let (_, replaced) =
            self.flip_types.flips.insert(plane, (flip_id, shown)).unwrap_or_default();
        for id in replaced {
            self.get(id).into_iter().for_each(|flight| flight.may_be_shown_again = false);
        }
        if let Some((_, showing)) =
            self.flip_types.early.remove(&plane).filter(|it| it.0 == flip_id)
        {
            self.flip_shown(plane, flip_id, showing);
        }
    }

    pub(super) fn flip_shown(&mut self, plane: Plane, flip_id: u64, showing: Showing) {
        self.flip_types.has_any = true;
        let Some((_, shown)) = self.flip_types.flips.get(&plane).filter(|flip| flip.0 == flip_id)
        else {
            self.flip_types.early.insert(plane, (flip_id, showing));
            return;
        };
        for id in shown.clone() {
            if let Some(flight) = self.get(id).filter(|it| it.showings.len() < MOST_SHOWINGS) {
                flight.showings.push(showing);
            }
        }
    }
}

impl Flight {
    /// Its own frame and the generated ones, in the order in which they reached the screen.
    pub(super) fn frames(&self) -> Vec<Present> {
        if self.showings.is_empty() || self.present.fate == Fate::Dropped {
            return vec![self.present];
        }
        let Present { runtime, mode, tearing, sync_interval, flags, .. } = self.present;
        let generated =
            Present { runtime, mode, tearing, sync_interval, flags, ..Present::default() };
        let mut own = Some(self.present);
        let mut frames = Vec::new();
        for &(time, frame_type) in &self.showings {
            let frame = match frame_type {
                FrameType::Application => {
                    own.take().unwrap_or(Present { frame_type: FrameType::Repeated, ..generated })
                }
                _ => Present { frame_type, ..generated },
            };
            let until_displayed = self.since_start(time);
            frames.push(Present { fate: Fate::Displayed, until_displayed, ..frame });
        }
        // The display time that the kernel gave was that of a generated frame.
        frames.extend(own.map(|own| Present { fate: Fate::Unknown, until_displayed: None, ..own }));
        frames
    }
}
