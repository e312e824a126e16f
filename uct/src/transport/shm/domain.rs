//! Opening the transport, and agreeing on a pair's segment and doorbells in the handshake.

use std::os::fd::AsFd;
use std::sync::Arc;

use ucs::config::Auto;
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::distance::Distance;
use super::doorbells::{DoorbellPage, OwnDoorbell, PeerDoorbell};
use super::prefetch_state::PrefetchState;
use super::{Interface, Opened, Settings, capabilities, segment};
use crate::api::Resource;
use crate::cm::{ConnInfo, Connector, Proposal, WireupData};
use crate::transport;

pub(crate) struct Domain(Settings);

impl Domain {
    pub fn new(settings: Settings) -> Result<Self> {
        // Where memory files are forbidden, the transport is left out and does not fail each
        // worker.
        OwnDoorbell::new().map(|_| Self(settings))
    }
}

impl transport::Domain for Domain {
    type Interface = Interface;

    fn resources(&self) -> Vec<Resource> {
        Resource::in_memory(*capabilities())
    }

    fn open(&self, wakeup: bool) -> Result<transport::Opened<Interface>> {
        let (own_doorbell, page) = OwnDoorbell::new()?;
        let interface = Interface::new(page, &self.0, wakeup)?;
        let Settings { ring_size, streaming_stores, .. } = self.0;
        let capacity = ring_size.0.next_power_of_two();
        Ok((
            interface,
            Some(Arc::new(ShmConnector { own_doorbell, capacity, streaming_stores, wakeup })),
        ))
    }
}

/// The parameters that each side sends the other. The file of the sender's doorbell comes with
/// them, and from the connecting side also the file of the segment.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ShmParams {
    capacity: u64,
    bell_number: u32,
    may_sleep: u32,
}

struct ShmConnector {
    own_doorbell: Arc<OwnDoorbell>,
    capacity: usize,
    streaming_stores: Auto<bool>,
    wakeup: bool,
}

impl Connector for ShmConnector {
    fn propose(&self, conn: &ConnInfo, offer: Option<&WireupData>) -> Result<Option<Proposal>> {
        if !conn.is_local() {
            return Ok(None);
        }
        let number = self.own_doorbell.take_number();
        let params = ShmParams {
            capacity: self.capacity as u64,
            bell_number: number.value as u32,
            may_sleep: self.wakeup.into(),
        };
        let mut ours = WireupData::of(&params);
        ours.files.push(self.own_doorbell.file.clone());
        let mut rings = None;
        if offer.is_none() {
            let (file, created) = segment::create(self.capacity)?;
            created.iter().for_each(|ring| ring.signals().reader_is_quiet.request());
            ours.files.push(Arc::new(file));
            rings = Some(created);
        }
        let (network, socket) = (conn.network.clone(), conn.socket.clone());
        let prefetch_state =
            PrefetchState::new(offer.is_none(), Distance::new(self.streaming_stores));
        let complete = move |theirs: WireupData| {
            let params: ShmParams = theirs.read()?;
            let (doorbell, [outbound, inbound]) = match (&theirs.files[..], rings) {
                ([doorbell], Some(rings)) => (doorbell, rings),
                ([doorbell, file], None) => {
                    let [inbound, outbound] = segment::map(file.as_fd(), params.capacity as usize)?;
                    (doorbell, [outbound, inbound])
                }
                _ => return Err(Error::new(Status::ShmemSegment, "the peer sent the wrong files")),
            };
            let page = DoorbellPage::map(doorbell.as_fd())?;
            let bell = PeerDoorbell {
                page,
                number: params.bell_number as usize,
                socket,
                network,
                prefetch_state,
            };
            let peer_may_sleep = params.may_sleep != 0;
            Ok(Box::new(Opened { outbound, inbound, number, bell, peer_may_sleep }) as _)
        };
        Ok(Some((ours, Box::new(complete))))
    }
}
