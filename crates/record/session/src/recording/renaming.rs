//! Writes a finished trace again, with the names that came after their frames. Readers then need
//! know nothing of that.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::Result;
use stackloom_model::*;
use stackloom_store::{Loom, Writer};

pub fn add_late_names(mut file: &File, late: &[LateNames]) -> Result<()> {
    file.rewind()?;
    let mut source = Loom::open(file, None)?;
    let mut writer = Writer::new(tempfile::tempfile()?, source.header())?;
    let mut renamer = Renamer { late, names: Interner::default(), stacks: vec![StackId::NONE] };
    let mut translator = Translator::default();
    let mut tables = Tables::initial();
    let mut batch = Batch::default();
    loop {
        let progress = source.read(&mut batch)?;
        tables.extend(&batch.definitions);
        batch.definitions.clear();
        let first_unseen = renamer.stacks.len();
        for stack in &tables.stacks[first_unseen..] {
            let frame = translator.frame(stack.frame, &tables, &mut renamer.names);
            renamer.add_stack(stack.caller, frame);
        }
        for event in &mut batch.events {
            let stack = renamer.stacks[std::mem::take(&mut event.stack).index()];
            translator.event(event, &tables, &mut renamer.names);
            event.stack = stack;
        }
        for (event_type, _) in &mut batch.folded {
            *event_type = translator.event_type(*event_type, &tables, &mut renamer.names);
        }
        renamer.names.flush(&mut batch.definitions);
        writer.write(&batch)?;
        if let Progress::End { complete } = progress {
            return Ok(overwrite(file, &writer.finish(complete)?)?);
        }
    }
}

struct Renamer<'a> {
    late: &'a [LateNames],
    names: Interner,
    /// By the old id of a stack: its new one.
    stacks: Vec<StackId>,
}

impl Renamer<'_> {
    fn add_stack(&mut self, old_caller: StackId, frame: FrameId) {
        let caller = self.stacks[old_caller.index()];
        let renamed = self.rename(frame);
        // As everywhere, a run of generated code without names is one frame.
        let is_unnamed = self.names[self.names[renamed].function].unnamed;
        let stack = match renamed != frame && is_unnamed && self.names[caller].frame == renamed {
            true => caller,
            false => self.names.intern(Stack { caller, frame: renamed }),
        };
        self.stacks.push(stack);
    }

    fn rename(&mut self, frame: FrameId) -> FrameId {
        let Self { late, names, .. } = self;
        let Frame { function, site, .. } = names[frame];
        if site.is_none() {
            return frame;
        }
        let mut function = names[function];
        let module = &*names[names[function.module].path];
        let mut maps = late.iter().filter(|map| map.module == module);
        if let Some(name) = maps.find_map(|map| map.find(names[site].address)) {
            function.name = names.string(name);
            function.unnamed = false;
        }
        let function = names.intern(function);
        names.intern(Frame { function, ..Frame::default() })
    }
}

/// The file grows first, so that a full disk leaves it as it was.
fn overwrite(mut file: &File, mut new: &File) -> io::Result<()> {
    let old_len = file.seek(SeekFrom::End(0))?;
    new.seek(SeekFrom::Start(old_len))?;
    if let Err(error) = io::copy(&mut new, &mut file) {
        file.set_len(old_len)?;
        return Err(error);
    }
    file.rewind()?;
    new.rewind()?;
    io::copy(&mut new.take(old_len), &mut file)?;
    file.set_len(new.metadata()?.len())
}
