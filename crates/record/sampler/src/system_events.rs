//! The event types that both captures record, under WPR's names for them.

use stackloom_model::{EventType, Interner, TypeId};

pub const SYSTEM_PROVIDER: &str = "System";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SystemEvent {
    SampledProfile,
    SampledWait,
    SampledTask,
    CSwitch,
    InferredCSwitch,
    Waiting,
    BriefWaits,
    WaitTarget,
    ReadyThread,
    ProcessCreate,
    ProcessDelete,
    ThreadCreate,
    ThreadDelete,
    ImageLoad,
    ImageUnload,
}

/// Caches the ids. Make a new one for each generation of the collector.
#[derive(Default)]
pub struct SystemTypes([TypeId; SystemEvent::ImageUnload as usize + 1]);

impl SystemTypes {
    pub fn id(&mut self, event: SystemEvent, names: &mut Interner) -> TypeId {
        let id = &mut self.0[event as usize];
        if id.is_none() {
            let is_sample = event == SystemEvent::SampledProfile;
            let named = EventType::new(SYSTEM_PROVIDER, &format!("{event:?}"));
            *id = names.event_type(EventType { is_sample, ..named });
        }
        *id
    }
}
