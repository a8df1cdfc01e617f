/* WebP, through libwebp: lossy or lossless, with or without alpha. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/bitmap.h"

static int find_orientation(const uint8_t *file, size_t bytes) {
    WebPDemuxer *chunks = WebPDemux(&(WebPData){file, bytes});
    WebPChunkIterator exif;
    int orientation = 0;
    if (chunks && WebPDemuxGetChunk(chunks, "EXIF", 1, &exif)) {
        orientation = exif_orientation(exif.chunk.bytes, exif.chunk.size);
        WebPDemuxReleaseChunkIterator(&exif);
    }
    WebPDemuxDelete(chunks);
    return orientation;
}

bool read_webp(const uint8_t *file, size_t bytes, ImageHeader *header, uint8_t *pixels, Error *error) {
    WebPBitstreamFeatures features;
    if (WebPGetFeatures(file, bytes, &features) != VP8_STATUS_OK)
        return fail(error, ERROR_INVALID, "the WebP's header is damaged");
    if (features.has_animation)
        return fail(error, ERROR_INVALID, "the WebP is an animation; send one frame of it");
    *header = (ImageHeader){
        .size = {features.width, features.height},
        .orientation = find_orientation(file, bytes),
        .channels = IMAGE_CHANNELS + (features.has_alpha != 0),
    };
    if (!pixels)
        return true;
    int stride = features.width * header->channels;
    return (features.has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto)(
               file, bytes, pixels, (size_t)stride * features.height, stride) ||
           fail(error, ERROR_INVALID, "the WebP is damaged");
}
