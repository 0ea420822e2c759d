//! Passes regions to another process over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use crate::Region;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

pub fn send_regions<const N: usize>(socket: impl AsFd, regions: [&Region; N]) -> io::Result<()> {
    let files: Vec<_> = regions.into_iter().map(Region::file).collect::<io::Result<_>>()?;
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(&files)) {
        return Err(io::Error::other("too many regions for one message"));
    }
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Reads at least one byte, and the regions that come with it.
pub(crate) fn receive(
    socket: impl AsFd,
    bytes: &mut [u8],
    flags: RecvFlags,
) -> io::Result<Vec<io::Result<Region>>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    if recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags | RecvFlags::CMSG_CLOEXEC)?.bytes
        == 0
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.map(Region::open).collect(),
        _ => Vec::new(),
    })
}

pub fn receive_regions<const N: usize>(socket: impl AsFd) -> io::Result<[Region; N]> {
    let regions: Vec<_> =
        receive(socket, &mut [0], RecvFlags::empty())?.into_iter().collect::<io::Result<_>>()?;
    regions.try_into().map_err(|_| io::Error::other("the other process sent the wrong number of regions"))
}
