//! What kind of memory lies behind a range, from `/proc/self/maps`.
//!
//! Only private anonymous memory loses its pages by calls of this process alone. Those of a file or
//! of a shared mapping also go when anyone truncates the file or punches a hole, and no event
//! reports that.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// The kernel formats only as many lines as are read.
const CHUNK: usize = 2048;
/// The kernel's default for `vm.max_map_count`.
const DEFAULT_MAP_LIMIT: usize = 65530;

fn lines() -> Option<impl Iterator<Item = Vec<u8>>> {
    let file = File::open("/proc/self/maps").ok()?;
    Some(BufReader::with_capacity(CHUNK, file).split(b'\n').map_while(Result::ok))
}

/// The whole mappings under `range`, if it has no hole and all are private and anonymous. Otherwise
/// the first mapping of another kind, or else `range` itself.
pub(super) fn private_anonymous(range: &Range<usize>) -> Result<Range<usize>, Range<usize>> {
    let (mut start, mut reached) = (range.start, range.start);
    let parsed =
        lines().into_iter().flatten().map_while(|line| parse(&String::from_utf8_lossy(&line)));
    for (mapping, is_private_anonymous) in parsed {
        if mapping.end <= reached {
            continue;
        }
        if mapping.start > reached {
            break;
        } else if !is_private_anonymous {
            return Err(mapping);
        }
        (start, reached) = (start.min(mapping.start), mapping.end);
        if reached >= range.end {
            return Ok(start..reached);
        }
    }
    Err(range.clone())
}

/// Reads `start-end rights offset device inode name`.
fn parse(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    let is_private = fields.next()?.ends_with('p');
    let (inode, name) = (fields.nth(2)?, fields.next().unwrap_or_default().trim_start());
    // Anonymous huge pages have a file, which nobody can open.
    Some((range, is_private && (inode == "0" || name == "/anon_hugepage (deleted)")))
}

/// Whether the process has used up half of the mappings that it may have, or of the usual number.
pub(super) fn are_many() -> bool {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_MAP_LIMIT);
    lines().is_none_or(|mut lines| lines.nth(limit.min(DEFAULT_MAP_LIMIT) / 2).is_some())
}
