//! Decides which native frame runs each Python frame.

use stackloom_cpython::PythonFrame;
use stackloom_symbols::NativeFrame;

use crate::classify::FrameClass;

/// A greenlet begins on top of whatever stack first switched to it. Gives the number of native
/// frames that are its own, if one is running.
pub(crate) fn greenlet_depth(classes: &[FrameClass]) -> Option<usize> {
    let evaluator = classes.iter().position(|&class| class == FrameClass::Evaluator)?;
    let start = classes[evaluator..].iter().position(|&class| class == FrameClass::Greenlet)?;
    Some(evaluator + start + 1)
}

/// Fills `inner` with, for each native frame, how many Python frames lie nearer the leaf than it.
/// Everything is leaf first. `is_whole` says that neither kind of frame was cut.
pub(crate) fn join(
    native: &[NativeFrame],
    classes: &[FrameClass],
    python: &[PythonFrame],
    is_whole: bool,
    inner: &mut Vec<usize>,
) {
    inner.clear();
    match python.first() {
        Some(PythonFrame { entry: 1, .. }) => {
            by_count(native, classes, python.len(), is_whole, inner)
        }
        _ => by_address(native, classes, python, inner),
    }
}

/// From 3.11, a run of Python frames ends at a record inside the native frame that runs it.
fn by_address(
    native: &[NativeFrame],
    classes: &[FrameClass],
    python: &[PythonFrame],
    inner: &mut Vec<usize>,
) {
    let mut runs = (1..).zip(python).filter(|(_, frame)| frame.entry != 0).peekable();
    let mut placed = 0;
    for (index, class) in classes.iter().enumerate() {
        let end = native.get(index + 1).map_or(0, |caller| caller.sp);
        while let Some((count, _)) = runs.next_if(|(_, frame)| frame.entry < end) {
            placed = count;
        }
        // A walk that was cut has no record for its outermost run.
        if runs.peek().is_none() && *class == FrameClass::Evaluator && inner.last() == Some(&placed)
        {
            placed = python.len();
        }
        inner.push(placed);
    }
}

/// Before 3.11, each call of the evaluator runs one Python frame. Only the innermost call may have
/// none, as it begins or ends, so a whole stack is counted from the root.
fn by_count(
    native: &[NativeFrame],
    classes: &[FrameClass],
    frames: usize,
    is_whole: bool,
    inner: &mut Vec<usize>,
) {
    let size = |index: usize| native.get(index + 1).map(|caller| caller.sp - native[index].sp);
    let named = classes.iter().filter(|&&class| class == FrameClass::Evaluator).count();
    // In a stripped build the evaluator's cold part has no name, but it has the same frame.
    let usual_size =
        classes.iter().rposition(|&class| class == FrameClass::Evaluator).and_then(size);
    let is_evaluator = |index: usize| match classes[index] {
        FrameClass::Evaluator => true,
        FrameClass::Unnamed => named < frames && usual_size.is_some() && size(index) == usual_size,
        _ => false,
    };
    let calls = (0..classes.len()).filter(|&index| is_evaluator(index)).count();
    let mut passed = 0;
    for index in 0..classes.len() {
        passed += usize::from(is_evaluator(index));
        inner.push(match passed {
            0 => 0,
            _ if is_whole => (passed + frames).saturating_sub(calls),
            _ => passed.min(frames),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::FrameClass::*;
    use super::*;

    /// The native frames are 100 bytes each.
    fn joined(classes: &[FrameClass], entries: &[u64], is_whole: bool) -> Vec<usize> {
        let native = (1..=classes.len() as u64).map(|index| NativeFrame { ip: 0, sp: 100 * index });
        let python = entries.iter().map(|&entry| PythonFrame { entry, ..PythonFrame::default() });
        let mut inner = Vec::new();
        join(&Vec::from_iter(native), classes, &Vec::from_iter(python), is_whole, &mut inner);
        inner
    }

    #[test]
    fn an_evaluator_that_has_no_frame_yet_gets_none() {
        let classes = [Evaluator, Builtin, Evaluator, Api, Evaluator, Launcher];
        assert_eq!(joined(&classes, &[0, 350, 550], true), [0, 0, 2, 2, 3, 3]);
        assert_eq!(joined(&classes, &[1, 1], true), [0, 0, 1, 1, 2, 2]);
    }

    #[test]
    fn frames_beyond_a_cut_are_left_for_the_root() {
        let classes = [Evaluator, Builtin, Api];
        assert_eq!(joined(&classes, &[150, 0, 950], false), [1, 1, 1]);
        assert_eq!(joined(&classes, &[1, 1, 1], false), [1, 1, 1]);
    }

    #[test]
    fn the_nameless_cold_part_of_the_evaluator_counts_as_it() {
        let classes = [Foreign, Unnamed, Builtin, Evaluator, Launcher];
        assert_eq!(joined(&classes, &[1, 1], true), [0, 1, 1, 2, 2]);
    }
}
